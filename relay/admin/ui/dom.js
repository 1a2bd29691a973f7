// Builds and updates elements. Strings only ever become text nodes or attribute
// values, so a name that looks like markup stays a name.

const svgTags = new Set(['svg', 'path', 'rect', 'line', 'g', 'text']);
const handlers = ['onclick', 'oninput', 'onchange', 'onsubmit'];

// h('a.one.two', {href}, ...children). Attributes and children that are false or missing are left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = svgTags.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (handlers.includes(name)) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? '' : value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null && child !== ''));
  return element;
}

// update makes parent's children look like the fresh ones, and keeps the elements
// that it can, so that focus, selection and typed text outlive a refresh. One with
// a data-key is only ever reused for the same key: a focused "Release" stays with its lease.
export function update(parent, fresh) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ''}`;
  const spare = Map.groupBy([...parent.childNodes], identity);
  const wanted = fresh.map((node) => {
    const old = spare.get(identity(node))?.shift();
    return old ? patch(old, node) : node;
  });
  for (const nodes of spare.values()) nodes.forEach((node) => node.remove());
  wanted.forEach((node, i) => {
    if (parent.childNodes[i] !== node) parent.insertBefore(node, parent.childNodes[i] ?? null);
  });
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of handlers) old[name] = fresh[name];
  update(old, [...fresh.childNodes]);
  return old;
}

const icons = {
  overview: 'M3 3h6v8H3zM11 3h6v4h-6zM11 9h6v8h-6zM3 13h6v4H3z',
  hosts: 'M3 4h14v5H3zM3 11h14v5H3zM6 6.5h.01M6 13.5h.01',
  devices: 'M7 2.5h6A1.5 1.5 0 0 1 14.5 4v12a1.5 1.5 0 0 1-1.5 1.5H7A1.5 1.5 0 0 1 5.5 16V4A1.5 1.5 0 0 1 7 2.5zM9 15h2',
  leases: 'M10 17a7 7 0 1 0 0-14 7 7 0 0 0 0 14zM10 6v4l2.5 2',
  queue: 'M3 5h14M3 10h10M3 15h6',
  tenants: 'M8 9a2.75 2.75 0 1 0 0-5.5A2.75 2.75 0 0 0 8 9zM2.5 16.5c0-3 2.5-4.5 5.5-4.5s5.5 1.5 5.5 4.5M13.5 4a2.7 2.7 0 0 1 0 4.7M15.5 12.6c1.2.7 2 2 2 3.9',
  usage: 'M4 16v-5M8 16V4M12 16V8M16 16v-3',
  events: 'M2.5 10h3l2.5-6 4 12 2.5-6h3',
  tokens: 'M7 16.5a3.5 3.5 0 1 0 0-7 3.5 3.5 0 0 0 0 7zM9.5 10.5 16 4M13.5 6.5l2 2',
  theme: 'M16.5 11.5A6.8 6.8 0 0 1 8.5 3.5a6.8 6.8 0 1 0 8 8z',
  leave: 'M8 3.5H4v13h4M12.5 6.5 16 10l-3.5 3.5M16 10H8',
  search: 'M9 14.5a5.5 5.5 0 1 0 0-11 5.5 5.5 0 0 0 0 11zM13 13l4 4',
  copy: 'M7 7h9.5v9.5H7zM13 7V3.5H3.5V13H7',
  done: 'M4.5 10.5l3.5 3.5 7.5-8',
};

export const icon = (name) => h('svg.icon', { viewBox: '0 0 20 20', 'aria-hidden': 'true' }, h('path', { d: icons[name] }));
