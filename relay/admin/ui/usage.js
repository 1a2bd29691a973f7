// What each tenant has used.

import { apiURL, get } from './api.js';
import { charts } from './charts.js';
import { h } from './dom.js';
import { card, empty, meter, number, stacked, sum, table, wait } from './parts.js';

async function allUsage() {
  const rows = [];
  for (let cursor = ''; cursor !== undefined;) {
    const page = await get('/usage', { limit: 1000, cursor });
    rows.push(...page.items);
    cursor = page.next;
  }
  return rows;
}

function byTenant(rows) {
  return [...Map.groupBy(rows, (row) => row.tenant)].map(([tenant, days]) => ({
    tenant,
    minutes: sum(days, (day) => day.deviceMinutes), leases: sum(days, (day) => day.leases), unserved: sum(days, (day) => day.unserved),
    waited: sum(days, (day) => day.waitSeconds), longest: Math.max(...days.map((day) => day.longestWaitSeconds)),
  })).sort((a, b) => b.minutes - a.minutes);
}

export const usage = {
  title: 'Usage', about: 'Device time and waiting time in the last 30 days.',
  load: () => Promise.all([allUsage(), get('/activity', { step: 'day' })]),
  tools: () => h('a.button', { href: apiURL('/usage.csv'), download: true }, 'Download CSV'),
  render([rows, activity]) {
    const tenants = byTenant(rows);
    const total = sum(tenants, (t) => t.minutes);
    const columns = [
      { name: 'Tenant', kind: 'lead', cell: (t) => stacked(t.tenant) },
      { name: 'Share', kind: 'wide', cell: (t) => h('div.load', `${number((100 * t.minutes) / (total || 1))}%`, meter([[t.minutes, 'busy'], [total - t.minutes, 'idle']])) },
      { name: 'Device-minutes', kind: 'figure', cell: (t) => number(t.minutes, t.minutes < 100 ? 1 : 0) },
      { name: 'Leases', kind: 'figure', cell: (t) => number(t.leases) },
      { name: 'Mean wait', kind: 'figure', cell: (t) => wait(t.waited / (t.leases + t.unserved || 1)) },
      { name: 'Longest wait', kind: 'figure', cell: (t) => wait(t.longest) },
      { name: 'Unserved', kind: 'figure', cell: (t) => number(t.unserved) },
    ];
    return [
      charts(activity.items, 'day'),
      card('By tenant', null, tenants.length ? table(columns, tenants, (t) => t.tenant) : empty('No device has been used yet')),
    ];
  },
};
