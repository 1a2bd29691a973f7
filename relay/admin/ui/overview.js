// The first page: is anything wrong, who holds what, and who waits.

import { createToken, joinCommand, sandboxCommands } from './actions.js';
import { get } from './api.js';
import { charts, periods } from './charts.js';
import { h, icon } from './dom.js';
import { eventDetail, eventSubject, eventTitle, hostReason, leases, listingTable } from './listings.js';
import {
  ago, badge, button, card, deviceMeter, empty, href, meter, number, sentence, since, snippet, stacked, sum,
} from './parts.js';

const rowsShown = 5;

const hostCount = (status) => sum(Object.values(status.hosts), (count) => count);

const tile = (title, page, figure, of, bar, note) => h('a.tile', { href: href(page) },
  h('span.label', title), h('span.big', number(figure), h('small', of)), bar, h('span.detail', note));

function tiles(status, waiters) {
  const { hosts, devices, leases: held, waiting } = status;
  const words = (counts, states) => states.filter((state) => counts[state]).map((state) => `${number(counts[state])}\u00a0${state}`).join(' · ');
  return h('div.tiles', { 'data-key': 'tiles' },
    tile('Hosts', 'hosts', hosts.ready, `of ${number(hostCount(status))} ready`,
      meter([[hosts.ready, 'good'], [hosts.draining, 'warn'], [hosts.unhealthy + hosts.offline, 'bad']]),
      words(hosts, ['offline', 'unhealthy', 'draining']) || 'All are ready'),
    tile('Devices', 'devices', devices.free, `of ${number(devices.free + devices.leased + devices.unavailable)} free`,
      deviceMeter(devices), words(devices, ['leased', 'unavailable']) || 'None is in use'),
    tile('Leases', 'leases', held.active, 'active', meter([[held.active, 'busy'], [held.reserving + held.cleaning, 'warn']]),
      words(held, ['reserving', 'cleaning']) || 'None starting or cleaning'),
    tile('Queue', 'queue', waiting, 'waiting', meter([[waiting, 'warn'], [waiting && held.active, 'idle']]),
      waiters.length ? ['The longest for ', since(waiters[0].queuedAt)] : 'Nobody waits'));
}

function setup(hasHost, hasTenant, isAdmin) {
  const step = (done, title, [kind, flags, label], where, commands) => h(`li.${done ? 'done' : 'open'}`,
    h('h3', done && icon('done'), title),
    !done && [
      h('p', "Make a token on the relay's machine:"), snippet(`device-relay tokens create ${flags}`),
      h('p', where), snippet(commands), isAdmin && button(label, () => createToken(kind), { class: 'primary' }),
    ]);
  return h('section.card.setup', { 'data-key': 'setup' },
    h('header', h('div', h('h2', 'Set up your pool'), h('p', 'Two steps, and an agent can drive its first device. This page follows along.'))),
    h('ol',
      step(hasHost, 'Add the first Mac', ['host', '--role host', 'Create a join token here'],
        'Then, on the Mac. It dials out, so it needs no open port:', joinCommand('TOKEN')),
      step(hasTenant, 'Add the first tenant', ['tenant', '--tenant acme', "Create a tenant's token here"],
        "Then, in the agent's sandbox:", `${sandboxCommands('TOKEN')}\nagent-device open com.example.app`)));
}

const more = (page, total) => h('a.more', { href: href(page) }, total ? `View all ${number(total)}` : 'View all');
const feed = (items, row) => h('ul.feed', items.map((item) => h('li', { 'data-key': item.id }, row(item))));

const attention = (status) => card('Needs attention', more('hosts'), feed(status.attention, (host) => [
  h('div', stacked(h('a', { href: href('hosts', { q: host.name }) }, host.name), hostReason(host))), badge(host.state),
]), status.troubled > status.attention.length && h('footer.pager', `and ${number(status.troubled - status.attention.length)} more`));

const waiting = (page) => card('Waiting', more('queue', page.total), feed(page.items, (w) => [
  h('div', stacked([w.tenant, h('span.aside', ` · ${w.run}`)], `${sentence(w.wants)}: ${w.why}`)), since(w.queuedAt),
]));

const recent = (page) => card('Recent events', more('events'), feed(page.items, (e) => [
  h('div', stacked(eventTitle(e), [eventSubject(e), eventDetail(e)].filter(Boolean).join(' · '))), ago(e.at),
]));

const stepOf = ({ query }) => query.step ?? 'minute';

export const overview = {
  title: 'Overview', about: 'The whole pool, live.',
  load(view) {
    const few = (path) => get(path, { limit: rowsShown });
    // These need the database. The rest is in the relay's memory, and matters most when that is away.
    const optional = (answer) => answer.catch(() => null);
    return Promise.all([
      few('/leases'), few('/queue'),
      optional(few('/events')), optional(get('/activity', { step: stepOf(view) })), view.hasTenant || optional(few('/tenants')),
    ]);
  },
  tools: (view) => hostCount(view.status) > 0 && periods(stepOf(view), (step) => href('overview', { step })),
  render([held, queue, events, activity, tenants], view) {
    const { status, isAdmin } = view;
    const hasHost = hostCount(status) > 0;
    view.hasTenant ||= tenants?.items.length > 0;
    return [
      (!hasHost || (tenants && !view.hasTenant)) && setup(hasHost, view.hasTenant, isAdmin),
      hasHost && [
        tiles(status, queue.items),
        h('div.pair', { 'data-key': 'troubles' }, status.troubled > 0 && attention(status), queue.items.length > 0 && waiting(queue)),
        activity && charts(activity.items, stepOf(view)),
        card('Leases', more('leases', held.total), held.items.length ? listingTable(leases, held.items, isAdmin) : empty(...leases.empty)),
      ],
      events?.items.length > 0 && recent(events),
    ];
  },
};
