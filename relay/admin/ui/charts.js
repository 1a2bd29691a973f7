// Bar charts of the pool's use. They are laid out in percent, so they fit any width.

import { h } from './dom.js';
import { card, choices, number, wait } from './parts.js';

const formats = {
  minute: { hour: 'numeric', minute: '2-digit' },
  hour: { weekday: 'short', hour: 'numeric' },
  day: { month: 'short', day: 'numeric', timeZone: 'UTC' },
};

// ceiling is a round figure at or above most, whose half is round too.
function ceiling(most, steps) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return steps.find((step) => step >= most) ?? [2, 4, 6, 8, 10].map((n) => n * power).find((n) => n >= most);
}

// series are drawn from back to front; the first is the tallest.
function chart({ title, points, step, series, format, steps = [] }) {
  const most = Math.max(...points.map(series[0].value));
  const top = ceiling(most, steps);
  const width = 100 / points.length;
  const clock = new Intl.DateTimeFormat(undefined, formats[step]);
  const time = (point) => clock.format(new Date(point.start));
  const column = (point, i) => h('g.column',
    h('rect.target', { x: `${i * width}%`, width: `${width}%`, height: '100%' }),
    series.filter(({ value }) => value(point) > 0).map(({ value, tone }) => {
      const height = Math.max((100 * value(point)) / top, 1);
      return h(`rect.${tone}`, { x: `${(i + 0.14) * width}%`, width: `${width * 0.72}%`, y: `${100 - height}%`, height: `${height}%`, rx: 1.5 });
    }),
    h('text', { x: '100%', y: -7 }, `${time(point)}: ${series.map(({ name, value }) => `${name.toLowerCase()} ${format(value(point))}`).join(', ')}`));
  return card(title, h('div.legend', series.map(({ name, tone }) => h(`span.${tone}`, name))),
    h('div.chart',
      h('div.scale', [top, top / 2, 0].map((figure) => h('span', format(figure)))),
      h('svg', { role: 'img', 'aria-label': `${title}: at most ${format(most)}, now ${format(series[0].value(points.at(-1)))}` },
        ['0%', '50%', '100%'].map((y) => h('line', { x2: '100%', y1: y, y2: y })), points.map(column)),
      h('div.times', [points[0], points[points.length >> 1], points.at(-1)].map((point) => h('span', time(point))))));
}

export const charts = (points, step) => h('div.pair', { 'data-key': 'charts' },
  chart({
    title: 'Devices in use', points, step, format: (figure) => number(figure, 1),
    series: [{ name: 'Mean', tone: 'busy', value: (point) => point.devicesInUse }],
  }),
  chart({
    title: 'Wait for a device', points, step, format: wait, steps: [2, 4, 10, 20, 40, 60, 120, 240, 360, 600, 1200, 1800, 3600],
    series: [
      { name: 'Longest', tone: 'faint', value: (point) => point.longestWaitSeconds },
      { name: 'Mean', tone: 'teal', value: (point) => point.meanWaitSeconds },
    ],
  }));

export const periods = (step, link) => choices('Period', [['minute', 'Hour'], ['hour', '2 days'], ['day', '30 days']], step, link);
