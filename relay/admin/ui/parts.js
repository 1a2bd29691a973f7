// Small pieces that several pages share.

import { withQuery } from './api.js';
import { h, icon } from './dom.js';

// The relay's clock is the one that leases expire by, and the browser's may differ.
let skew = 0;
// relayURL goes into commands for other machines. Without TLS the relay may know only its loopback address.
export let relayURL = new URL('.', location.href).href.replace(/\/$/, '');

export function setRelay(status) {
  skew = Date.parse(status.now) - Date.now();
  if (location.protocol === 'http:' && status.url.startsWith('https:')) relayURL = status.url;
}

const now = () => Date.now() + skew;

export const number = (n, digits = 0) => n.toLocaleString('en', { maximumFractionDigits: digits });
export const counted = (n, noun) => `${number(n)} ${noun}${n === 1 ? '' : 's'}`;
export const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
// sentence leaves a first word alone that is a name, such as agent-device or a serial.
export const sentence = (text) => text?.replace(/^[a-z](?=[a-z]*( |$))/, (letter) => letter.toUpperCase());

export function span(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const units = [[Math.floor(seconds / 86400), 'd'], [Math.floor(seconds / 3600) % 24, 'h'], [Math.floor(seconds / 60) % 60, 'm'], [seconds % 60, 's']];
  const first = units.findIndex(([count]) => count);
  return first < 0 ? '0s' : units.slice(first, first + 2).filter(([count]) => count).map((unit) => unit.join('')).join(' ');
}

export const wait = (seconds) => (seconds < 10 ? `${number(seconds, 1)}s` : span(seconds * 1000));

const moment = (time, text) => h('time', { datetime: time, title: new Date(time).toLocaleString() }, text);
export const since = (time) => moment(time, span(now() - Date.parse(time)));
export const until = (time) => moment(time, span(Date.parse(time) - now()));

export function ago(time) {
  const ms = now() - Date.parse(time);
  return moment(time, ms < 5000 ? 'just now' : `${span(ms).split(' ')[0]} ago`);
}

export const href = (page, query) => withQuery(`#/${page}`, query);

const tones = {
  ready: 'good', active: 'good', free: 'good', leased: 'busy', reserving: 'busy',
  draining: 'warn', cleaning: 'warn', unhealthy: 'bad', unavailable: 'bad', offline: 'bad',
};

export const stateName = (state) => sentence(state.replace('-', ' '));
export const badge = (state) => h(`span.badge.${tones[state] ?? 'plain'}`, stateName(state));
export const chips = (labels) => Object.entries(labels).sort().map(([key, value]) => h('span.chip', `${key}=${value}`));
export const stacked = (main, detail) => [h('div.main', main), detail && h('div.detail', detail)];
export const none = () => h('span.none', '–');

export const button = (label, onclick, attributes) => h('button', { type: 'button', onclick, ...attributes }, label);

// meter draws parts, each a count and a tone, as shares of one bar.
export function meter(parts) {
  const total = sum(parts, ([count]) => count);
  let x = 0;
  return h('svg.meter', { 'aria-hidden': 'true' }, parts.filter(([count]) => count).map(([count, tone]) => {
    const width = (100 * count) / total;
    x += width;
    return h(`rect.${tone}`, { x: `${x - width}%`, width: `${width}%`, height: '100%' });
  }));
}

export const deviceMeter = ({ leased, free, unavailable }) => meter([[leased, 'busy'], [free, 'idle'], [unavailable, 'bad']]);

// choices is a row of links, of which one is current.
export const choices = (label, options, current, link) => h('nav.choices', { 'aria-label': label },
  options.map(([value, text, count]) => h('a', { href: link(value), 'aria-current': value === current && 'true' },
    text, count != null && h('span.count', number(count)))));

export const empty = (title, text) => h('div.empty', h('strong', title), text && h('p', text));

export const card = (title, more, ...content) => h('section.card', { 'data-key': title },
  h('header', h('h2', title), more), content);

// table takes columns of {name, cell, kind}. On a phone each row becomes a card.
export function table(columns, items, key) {
  const kind = (column) => (column.kind ? `.${column.kind}` : '');
  return h('div.scroll', h('table',
    h('thead', h('tr', columns.map((column) => h(`th${kind(column)}`, { scope: 'col' }, h('span', column.name))))),
    h('tbody', items.map((item) => h('tr', { 'data-key': key(item) },
      columns.map((column) => h(`td${kind(column)}`, { 'data-label': column.name }, column.cell(item))))))));
}

// snippet is text to be copied. Browsers offer no clipboard on plain http, so there it is only selected.
export function snippet(text) {
  const copy = async (event) => {
    getSelection().selectAllChildren(event.currentTarget.previousSibling);
    await navigator.clipboard?.writeText(text).then(() => toast('Copied.'), () => {});
  };
  return h('div.snippet', h('pre', text), button(icon('copy'), copy, { class: 'quiet', 'aria-label': 'Copy' }));
}

export function toast(text, tone = 'good') {
  const note = h(`div.toast.${tone}`, text);
  document.getElementById('toasts').append(note);
  setTimeout(() => note.remove(), tone === 'bad' ? 10_000 : 4000);
}
