// The pages that are one searchable table. Each is a description that listing() turns into a page.

import * as actions from './actions.js';
import { get } from './api.js';
import { h, icon } from './dom.js';
import {
  ago, badge, button, chips, choices, counted, deviceMeter, empty, href, none, number, sentence, since, span, stacked, stateName, table, until,
} from './parts.js';

const pageSize = 50;

const link = (page, query, text) => h('a', { href: href(page, query) }, text);
const hostLink = (name) => link('hosts', { q: name }, name);
const action = (verb, target, onclick, tone = '') => button(verb, onclick, { class: `small ${tone}`, 'aria-label': `${verb} ${target}` });
const platformName = (platform) => ({ ios: 'iOS', android: 'Android' })[platform] ?? platform;

export const hostReason = (host) => [
  sentence(host.reason),
  host.state === 'offline' && [host.reason && ' · ', 'for ', since(host.since), host.drained && ' · drained'],
];

const hosts = {
  title: 'Hosts', about: 'The machines that offer devices, and why any is out.',
  empty: ['No hosts yet', 'The overview shows how to add the first Mac.'],
  states: ['ready', 'draining', 'unhealthy', 'offline'], counts: (status) => status.hosts,
  create: ['Add a host', () => actions.createToken('host')],
  columns: [
    { name: 'Host', kind: 'lead', cell: (host) => stacked(host.name, [host.reservedFor && h('span.chip.reserved', `Reserved for ${host.reservedFor}`), chips(host.labels)]) },
    { name: 'State', kind: 'wide', cell: (host) => stacked(badge(host.state), hostReason(host)) },
    {
      name: 'Leased',
      cell: ({ name, devices }) => h('a.load', { href: href('devices', { host: name }) },
        `${devices.leased} of ${devices.leased + devices.free + devices.unavailable}`, deviceMeter(devices)),
    },
    { name: 'Round trip', kind: 'figure', cell: (host) => (host.rttMs ? `${number(host.rttMs, host.rttMs < 10 ? 1 : 0)} ms` : none()) },
    {
      name: 'Versions', kind: 'brief',
      cell: (host) => (host.version ? stacked(`agent-device ${host.agentDeviceVersion || '?'}`, `${host.version} · ${host.os}/${host.arch}`) : none()),
    },
  ],
  actions: (host) => [
    action(host.drained ? 'Undrain' : 'Drain', host.name, () => actions.setDrained(host, !host.drained)),
    action('Reserve', host.name, () => actions.reserve(host)),
    action('Remove', host.name, () => actions.remove(host), 'risky'),
  ],
};

const devices = {
  title: 'Devices', about: 'What exists now, and what hosts can create on demand.',
  empty: ['No devices', 'They show here within seconds of a host joining.'],
  states: ['free', 'leased', 'unavailable', 'on-demand'],
  key: (d) => [d.host, d.id, d.name, d.osVersion, d.lease].join(' '),
  columns: [
    { name: 'Device', kind: 'lead', cell: (d) => stacked(d.name, h('code', d.id)) },
    { name: 'State', kind: 'wide', cell: (d) => stacked(badge(d.state), sentence(d.reason)) },
    { name: 'System', cell: (d) => stacked(`${platformName(d.platform)} ${d.osVersion ?? ''}`, [d.kind === 'device' ? 'Physical' : sentence(d.kind), d.apiLevel && ` · API ${d.apiLevel}`]) },
    { name: 'Host', cell: (d) => (d.host ? hostLink(d.host) : counted(d.hosts, 'host')) },
    { name: 'Held by', cell: (d) => (d.lease ? link('leases', { q: d.lease }, d.tenant) : none()) },
  ],
};

export const leases = {
  title: 'Leases', about: 'Who holds which device.',
  empty: ['No device is leased', 'A lease shows here the moment an agent asks for a device.'],
  states: ['active', 'reserving', 'cleaning'], counts: (status) => status.leases,
  columns: [
    { name: 'Holder', kind: 'lead', cell: (l) => stacked(l.tenant, link('events', { lease: l.id }, l.run)) },
    { name: 'Device', cell: (l) => stacked(l.deviceName, h('code', l.device)) },
    { name: 'Host', cell: (l) => hostLink(l.host) },
    { name: 'State', cell: (l) => stacked(badge(l.state), l.takenOver ? 'A person has taken over' : sentence(l.reason)) },
    { name: 'Last command', cell: (l) => (l.lastCommand ? h('code', l.lastCommand) : none()) },
    { name: 'Age', kind: 'figure', cell: (l) => since(l.grantedAt ?? l.queuedAt) },
    { name: 'Time left', kind: 'figure', cell: (l) => (l.expiresAt ? until(l.expiresAt) : none()) },
  ],
  actions: (l) => l.state !== 'cleaning' && action('Release', l.run, () => actions.release(l), 'risky'),
};

const queue = {
  title: 'Queue', about: 'Who waits for a device, and why.',
  empty: ['Nobody is waiting', 'Requests wait here when every matching device is busy.'],
  columns: [
    { name: 'Caller', kind: 'lead', cell: (w) => stacked(w.tenant, w.run) },
    { name: 'Wants', kind: 'wide', cell: (w) => sentence(w.wants) },
    { name: 'Waits because', kind: 'wide', cell: (w) => sentence(w.why) },
    { name: 'Waited', kind: 'figure', cell: (w) => since(w.queuedAt) },
  ],
  actions: (w) => action('End wait', w.run, () => actions.turnAway(w), 'risky'),
};

const tenants = {
  title: 'Tenants', about: "Each team's share of the pool.",
  empty: ['No tenants yet', 'A tenant exists once it has a token.'],
  create: ['Add a tenant', () => actions.createToken('tenant')],
  key: (t) => t.name,
  columns: [
    { name: 'Tenant', kind: 'lead', cell: (t) => stacked(t.name) },
    { name: 'Leases', kind: 'figure', cell: (t) => link('leases', { tenant: t.name }, number(t.leases)) },
    { name: 'Waiting', kind: 'figure', cell: (t) => link('queue', { tenant: t.name }, number(t.waiting)) },
    { name: 'Most leases', kind: 'figure', cell: (t) => (t.maxLeases ? number(t.maxLeases) : none()) },
    { name: 'Weight', kind: 'figure', cell: (t) => number(t.weight) },
    { name: 'Longest lease', kind: 'figure', cell: (t) => (t.longestLeaseMs ? span(t.longestLeaseMs) : none()) },
    { name: 'Hosts', cell: (t) => (Object.keys(t.hosts).length ? chips(t.hosts) : 'Any') },
  ],
  actions: (t) => action('Edit', t.name, () => actions.editTenant(t)),
};

const tokens = {
  title: 'Tokens', about: 'Who may call the relay. A secret is shown once, when it is created.',
  empty: ['No tokens'], states: ['active', 'expired', 'revoked'],
  create: ['Create a token', () => actions.createToken()],
  columns: [
    { name: 'For', kind: 'lead', cell: (t) => stacked(t.tenant ?? (t.anyTenant ? 'Any tenant' : sentence(t.role)), t.note) },
    { name: 'Id', cell: (t) => h('code', t.id) },
    { name: 'Role', cell: (t) => (t.job ? 'Job' : sentence(t.role)) },
    { name: 'State', cell: (t) => badge(t.state) },
    { name: 'Created', cell: (t) => stacked(ago(t.createdAt), `by ${t.createdBy}`) },
    { name: 'Expires in', kind: 'figure', cell: (t) => (t.state === 'active' ? until(t.expiresAt) : none()) },
  ],
  actions: (t) => t.state === 'active' && action('Revoke', t.id, () => actions.revoke(t), 'risky'),
};

const eventTones = {
  'lease.granted': 'busy', 'host.online': 'good', 'host.joined': 'good', 'host.undrained': 'good',
  'request.refused': 'warn', 'host.drained': 'warn', 'host.offline': 'bad', 'host.benched': 'bad',
};

export const eventTitle = (e) => h(`span.dot.${eventTones[e.kind] ?? 'plain'}`, sentence(e.kind.replace('.', ' ')));
export const eventSubject = (e) => [e.tenant, e.run, e.host, e.device].filter(Boolean).join(' · ');
export const eventDetail = (e) => [
  e.kind === 'request.refused' && e.reason, e.detail || (e.kind !== 'request.refused' && e.reason),
  e.waitedMs >= 1000 && `waited ${span(e.waitedMs)}`, e.heldMs && `held ${span(e.heldMs)}`,
].filter(Boolean).join(' · ');

const events = {
  title: 'History', about: 'Every grant, end, refusal, host change and admin action.',
  empty: ['Nothing has happened yet'], stateParameter: 'kind', states: ['lease', 'host', 'request', 'token', 'tenant'],
  stateNames: { lease: 'Leases', host: 'Hosts', request: 'Refusals', token: 'Tokens', tenant: 'Tenants' },
  columns: [
    { name: 'Event', kind: 'lead', cell: (e) => stacked(eventTitle(e)) },
    { name: 'About', kind: 'wide', cell: (e) => (eventSubject(e) ? stacked(eventSubject(e), eventDetail(e)) : eventDetail(e)) },
    { name: 'By', cell: (e) => (e.actor ? h('code', e.actor) : none()) },
    { name: 'When', kind: 'figure', cell: (e) => ago(e.at) },
  ],
};

export function listingTable(spec, items, isAdmin) {
  const columns = isAdmin && spec.actions ? [...spec.columns, { name: 'Actions', kind: 'actions', cell: spec.actions }] : spec.columns;
  return table(columns, items, spec.key ?? ((item) => item.id));
}

function toolbar(name, spec, { query, status, search }) {
  const parameter = spec.stateParameter ?? 'state';
  const counts = spec.counts?.(status) ?? {};
  return h('div.toolbar',
    h('label.search', icon('search'), h('input', {
      type: 'search', value: query.q, placeholder: `Search ${spec.title.toLowerCase()}`, 'aria-label': `Search ${spec.title.toLowerCase()}`,
      'aria-keyshortcuts': '/', oninput: (event) => search(event.target.value),
    })),
    ['host', 'tenant', 'lease'].filter((filter) => query[filter]).map((filter) => h('a.filter',
      { href: href(name, { ...query, [filter]: '' }), 'aria-label': `Drop the filter ${filter} ${query[filter]}` }, `${sentence(filter)} ${query[filter]} ×`)),
    spec.states && choices('Filter', [['', 'All'], ...spec.states.map((state) => [state, spec.stateNames?.[state] ?? stateName(state), counts[state]])],
      query[parameter] ?? '', (value) => href(name, { ...query, [parameter]: value })));
}

function pager(page, { cursors, turn }) {
  const first = cursors.length * pageSize;
  return (page.next || cursors.length > 0) && h('footer.pager',
    h('span', `${number(first + 1)}–${number(first + page.items.length)}${page.total ? ` of ${number(page.total)}` : ''}`),
    button('Previous', () => turn(cursors.slice(0, -1)), { class: 'small', disabled: !cursors.length }),
    button('Next', () => turn([...cursors, page.next]), { class: 'small', disabled: !page.next }));
}

const listing = (name, spec) => ({
  title: spec.title, about: spec.about,
  load: ({ query, cursors }) => get(`/${name}`, { ...query, limit: pageSize, cursor: cursors.at(-1) }),
  tools: ({ isAdmin }) => isAdmin && spec.create && button(...spec.create, { class: 'primary' }),
  render(page, view) {
    const narrowed = view.cursors.length || Object.values(view.query).some(Boolean);
    const nothing = narrowed ? ['Nothing matches', 'Try other words, or drop a filter.'] : spec.empty;
    return [
      toolbar(name, spec, view),
      h('section.card', page.items.length ? listingTable(spec, page.items, view.isAdmin) : empty(...nothing), pager(page, view)),
    ];
  },
});

export const listings = Object.fromEntries(Object.entries({ hosts, devices, leases, queue, tenants, tokens, events })
  .map(([name, spec]) => [name, listing(name, spec)]));
