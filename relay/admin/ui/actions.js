// What an admin can do. The page learns of each result from the stream of changes.

import { explain, send } from './api.js';
import { h } from './dom.js';
import { button, counted, relayURL, snippet, toast } from './parts.js';

function openDialog(title, ...content) {
  const dialog = h('dialog', { 'aria-labelledby': 'dialog-title' }, h('h2', { id: 'dialog-title' }, title), content);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

const closeDialog = (event) => event.target.closest('dialog').close();

// ask shows a form until submit has worked. Where work would be lost, Enter cancels.
function ask({ title, content, verb, danger = false, submit }) {
  const problem = h('p.problem', { role: 'alert' });
  const confirm = h(`button.${danger ? 'danger' : 'primary'}`, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      const next = await submit(Object.fromEntries(new FormData(event.target)));
      dialog.close();
      next?.();
    } catch (error) {
      problem.textContent = explain(error);
      confirm.disabled = false;
    }
  };
  const dialog = openDialog(title, h('form', { onsubmit }, content, problem,
    h('footer', button('Cancel', closeDialog, { autofocus: danger }), confirm)));
}

const field = (label, control, help) => h('label.field', h('span', label), control, help && h('small', help));
const path = (collection, id) => `/${collection}/${encodeURIComponent(id)}`;

const confirmDelete = (title, text, verb, target, done) => ask({
  title, verb, danger: true, content: h('p', text),
  submit: () => send('DELETE', target).then(() => toast(done)),
});

export const release = (lease) => confirmDelete('Release this lease?',
  `The run ${lease.run} of ${lease.tenant} loses ${lease.deviceName} on ${lease.host} at once, with all that it did there.`,
  'Release', path('leases', lease.id), `Released the lease of ${lease.run}.`);

export const turnAway = (waiter) => confirmDelete('End this wait?',
  `The run ${waiter.run} of ${waiter.tenant} loses its place in the queue, and its request fails.`,
  'End wait', path('leases', waiter.id), `Ended the wait of ${waiter.run}.`);

export const remove = (host) => confirmDelete(`Remove ${host.name}?`,
  `${host.devices.leased ? `This ends ${counted(host.devices.leased, 'lease')} at once. ` : ''}To come back, the host needs a new join token.`,
  'Remove', path('hosts', host.id), `Removed ${host.name}.`);

export const revoke = (token) => confirmDelete('Revoke this token?',
  `Whoever uses ${token.id}${token.note ? ` (${token.note})` : ''} is refused within seconds, and its leases end. This cannot be undone.`,
  'Revoke', path('tokens', token.id), `Revoked ${token.id}.`);

// Draining loses no work, so it needs no confirmation.
export const setDrained = (host, drained) => send('PATCH', path('hosts', host.id), { drained }).then(
  () => toast(drained ? `${host.name} takes no new leases.` : `${host.name} takes leases again.`),
  (error) => toast(explain(error), 'bad'));

export const reserve = (host) => ask({
  title: `Reserve ${host.name}`, verb: 'Save',
  content: field('Tenant', h('input', { name: 'tenant', value: host.reservedFor }), 'No other tenant gets a new lease here. Leave it empty to serve all.'),
  submit: ({ tenant }) => send('PATCH', path('hosts', host.id), { reservedFor: tenant.trim() }).then(() => toast('Saved.')),
});

function parseLabels(text) {
  const pairs = text.split(',').filter((pair) => pair.trim()).map((pair) => pair.match(/^([^=]+)=(.*)$/)?.slice(1).map((part) => part.trim()));
  if (pairs.includes(undefined)) throw new Error('Write each label as key=value');
  return Object.fromEntries(pairs);
}

export function editTenant(tenant) {
  const count = (name, value, attributes) => h('input', { name, type: 'number', min: 0, value: value || '', placeholder: 'No limit', ...attributes });
  ask({
    title: `Limits of ${tenant.name}`, verb: 'Save',
    content: [
      field('Most leases at once', count('most', tenant.maxLeases)),
      field('Weight', count('weight', tenant.weight, { min: 1, required: true, placeholder: '' }), 'Its share of the pool while others wait too.'),
      field('Longest lease, in minutes', count('longest', tenant.longestLeaseMs / 60_000, { step: 'any' })),
      field('Only hosts with these labels', h('input', {
        name: 'hosts', placeholder: 'Any host', value: Object.entries(tenant.hosts).map((pair) => pair.join('=')).join(', '),
      })),
    ],
    submit: ({ most, weight, longest, hosts }) => send('PATCH', path('tenants', tenant.name), {
      maxLeases: Number(most), weight: Number(weight), longestLeaseMs: Math.round(longest * 60_000), hosts: parseLabels(hosts),
    }).then(() => toast('Saved.')),
  });
}

export const joinCommand = (token) => `device-relay hostagent run --relay ${relayURL} \\\n  --join-token ${token}`;
export const sandboxCommands = (token) => `export AGENT_DEVICE_DAEMON_BASE_URL=${relayURL}\nexport AGENT_DEVICE_DAEMON_AUTH_TOKEN=${token}`;

function showToken({ role, token, expiresAt }) {
  const [use, text] = { host: ['Run this on the Mac.', joinCommand(token)], caller: ["Set these in the agent's sandbox.", sandboxCommands(token)] }[role]
    ?? ['It signs in here, and goes with --token on the command line.', token];
  openDialog('Token created',
    h('p', `${use} The token lasts until ${new Date(expiresAt).toLocaleString()}, and is not shown again.`), snippet(text),
    h('footer', button('Done', closeDialog, { class: 'primary' })));
}

export function createToken(kind = 'tenant') {
  const select = (name, options, chosen, onchange) => h('select', { name, onchange },
    options.map(([value, text]) => h('option', { value, selected: value === chosen }, text)));
  const tenant = field('Tenant', h('input', { name: 'tenant', required: true, placeholder: 'acme', autocapitalize: 'off' }));
  const choose = (value) => { tenant.hidden = tenant.control.disabled = value !== 'tenant'; };
  choose(kind);
  ask({
    title: 'Create a token', verb: 'Create',
    content: [
      field('For', select('kind', [
        ['tenant', "One tenant's agents"], ['host', 'A Mac, to join the pool'], ['viewer', 'A viewer, who changes nothing'],
        ['admin', 'An admin'], ['any', 'Agents that name their own tenant'],
      ], kind, (event) => choose(event.target.value))),
      tenant,
      field('Lasts', select('hours', [[0, 'The default: 90 days, or an hour to join'], [1, 'An hour'], [24, 'A day'], [720, '30 days'], [8760, 'A year']])),
      field('Note', h('input', { name: 'note', placeholder: 'What it is for' })),
    ],
    async submit(form) {
      const whose = { tenant: { tenant: form.tenant?.trim() }, any: { anyTenant: true } }[form.kind] ?? { role: form.kind };
      const token = await send('POST', '/tokens', { ...whose, note: form.note, ttlMs: form.hours * 3_600_000 });
      return () => showToken(token);
    },
  });
}
