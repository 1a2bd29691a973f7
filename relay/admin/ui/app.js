// Signs in, routes, and keeps the current page live.

import { apiURL, explain, get, send } from './api.js';
import { h, icon, update } from './dom.js';
import { listings } from './listings.js';
import { overview } from './overview.js';
import { button, empty, href, number, sentence, setRelay, snippet, toast } from './parts.js';
import { usage } from './usage.js';

const { hosts, devices, leases, queue, tenants, events, tokens } = listings;
const pages = { overview, hosts, devices, leases, queue, tenants, usage, events, tokens };

// Renewals and last commands change without an announcement, so a page is also reloaded this often.
const staleAfter = 3000;

// role is undefined until the relay has answered, and null when signed out.
let role;
let status;
// view is the page on show: its name, query, cursors and data. Navigating replaces it.
let view;
let problem = '';
let changes;

function draw() {
  if (role === undefined && !problem) return;
  update(document.getElementById('app'), [role ? shell() : signInForm()]);
}

const brand = () => h('div.brand', h('img', { src: 'ui/icon.svg', alt: '', width: 26, height: 26 }), 'device-relay');

function signInForm() {
  const onsubmit = async (event) => {
    event.preventDefault();
    await send('POST', '/session', { token: event.target.token.value }).then(enter, (error) => leave(explain(error)));
  };
  return h('main.gate', { 'data-key': 'gate' }, h('form.card', { onsubmit },
    brand(), h('h1', 'Sign in'),
    h('input', { hidden: true, autocomplete: 'username', value: location.host }), // for password managers
    h('label.field', h('span', 'Admin or viewer token'), h('input', { name: 'token', type: 'password', required: true, autofocus: true, autocomplete: 'current-password' })),
    h('p.problem', { role: 'alert' }, problem), h('button.primary', 'Sign in'),
    h('p.detail', "No token yet? On the relay's machine, run:"), snippet('device-relay tokens create --role admin')));
}

function navigation() {
  const counts = status && { hosts: [status.troubled, 'bad'], leases: [status.leases.active, 'plain'], queue: [status.waiting, 'warn'] };
  return h('nav.pages', { 'aria-label': 'Pages' }, Object.entries(pages).map(([name, { title }]) => {
    const [count, tone] = counts?.[name] ?? [];
    return h('a', { href: href(name), 'aria-current': name === view.name && 'page' }, icon(name), title, count > 0 && h(`span.count.${tone}`, number(count)));
  }));
}

function shell() {
  const page = pages[view.name];
  const context = Object.assign(view, { status, isAdmin: role === 'admin', search, turn });
  const warning = problem || (status?.storeUp === false && "The relay's database does not answer. No lease can start or end until it does.");
  const signOut = () => send('DELETE', '/session').then(() => leave(''), (error) => toast(explain(error), 'bad'));
  return h('div.shell',
    button('Skip to the content', () => document.querySelector('h1').focus(), { class: 'skip' }),
    h('aside', brand(), navigation(), h('footer',
      h('div', h(`span.dot.${problem ? 'bad' : 'good'}`, problem ? 'Not live' : 'Live'), h('div.detail', [sentence(role), status?.version].filter(Boolean).join(' · '))),
      button(icon('theme'), switchTheme, { class: 'quiet', 'aria-label': 'Switch between light and dark' }),
      button(icon('leave'), signOut, { class: 'quiet', 'aria-label': 'Sign out' }))),
    h('main', { 'data-key': view.name, 'aria-busy': String(!view.loaded) },
      warning && h('p.banner', { role: 'alert' }, warning),
      h('header.title', h('div', h('h1', { tabindex: -1 }, page.title), h('p', page.about)), view.data && page.tools?.(context)),
      view.data ? page.render(view.data, context) : view.loaded && empty('This page could not be loaded')));
}

function enter(identity) {
  [role, problem] = [identity.role, ''];
  navigate();
}

function leave(reason) {
  [role, status, view, problem] = [null, undefined, undefined, reason];
  changes?.close();
  document.querySelector('dialog')?.close();
  draw();
}

function navigate() {
  if (!role) return;
  const [path, parameters] = location.hash.slice(2).split('?');
  const name = Object.hasOwn(pages, path) ? path : 'overview';
  const query = Object.fromEntries(new URLSearchParams(parameters));
  document.title = `${pages[name].title} · device-relay`;
  show({ name, query, cursors: [] });
  const tab = document.querySelector('.pages [aria-current]');
  tab.parentNode.scrollLeft = tab.offsetLeft - innerWidth / 2; // on a phone
  const box = document.querySelector('input[type=search]');
  if (box && box.value !== (query.q ?? '')) box.value = query.q ?? '';
}

// show keeps a page's old rows up until the new ones are there, so that typing does not flicker.
function show(next) {
  view = { ...next, data: view?.name === next.name ? view.data : undefined };
  draw();
  refresh();
}

function search(q) {
  history.replaceState(null, '', href(view.name, { ...view.query, q }));
  navigate();
}

function turn(cursors) {
  show({ name: view.name, query: view.query, cursors });
  scrollTo(0, 0);
}

let loading = false;
let nextLoad = 0;
let stale = false;

// refresh runs one load at a time, and rests in proportion to how long that took,
// so that open dashboards cannot add much to a relay that is busy.
async function refresh() {
  stale = true;
  if (loading || !role || document.hidden || (view.loaded && Date.now() < nextLoad)) return;
  [loading, stale] = [true, false];
  const [asked, start] = [view, Date.now()];
  const [pool, page] = await Promise.allSettled([get('/status'), pages[asked.name].load(asked)]);
  [loading, nextLoad] = [false, Date.now() + Math.max(500, 3 * Math.min(Date.now() - start, 2000))];
  if (asked !== view) return refresh();
  const failure = pool.reason ?? page.reason;
  if (failure?.status === 401) return leave(explain(failure));
  if (pool.value) setRelay(status = pool.value);
  if (page.value && status) view.data = page.value;
  [view.loaded, problem] = [true, failure ? explain(failure) : ''];
  if (!failure) listen();
  draw();
}

function listen() {
  if (changes && changes.readyState !== EventSource.CLOSED) return;
  changes = new EventSource(apiURL('/changes'));
  changes.onmessage = refresh;
  // The next load tells why the stream ended, and opens another.
  changes.onerror = ({ target }) => {
    target.close();
    stale = true;
  };
}

function switchTheme() {
  const dark = (localStorage.theme ?? (matchMedia('(prefers-color-scheme: dark)').matches ? 'dark' : 'light')) === 'dark';
  document.documentElement.dataset.theme = localStorage.theme = dark ? 'light' : 'dark';
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

addEventListener('hashchange', navigate);

addEventListener('keydown', (event) => {
  const box = document.querySelector('input[type=search]');
  if (event.key === '/' && box && !event.target.closest('input, select, dialog')) {
    event.preventDefault();
    box.focus();
  }
});

// A browser has few connections to each server, so a hidden tab gives its stream up.
document.addEventListener('visibilitychange', () => (document.hidden ? changes?.close() : refresh()));

setInterval(() => {
  if (!role || document.hidden) return;
  if (stale || Date.now() > nextLoad + staleAfter) refresh();
  draw(); // for the running clocks
}, 1000);

get('/identity').then(enter, (error) => leave(error.status === 401 ? '' : explain(error)));
