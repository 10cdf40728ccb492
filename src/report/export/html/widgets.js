// What the views share. Text enters the page only as text nodes.

const find = (selector) => document.querySelector(selector);

// `element('p.hint', ...)` is a paragraph of that class.
function element(kind, ...children) {
  const [tag, ...classes] = kind.split('.');
  const node = document.createElement(tag);
  node.classList.add(...classes);
  children.flat().forEach((child) => node.append(child));
  return node;
}

const button = (label, onclick) => Object.assign(element('button', label), { onclick });
const definitions = (pairs) => element('dl', pairs.flatMap(([key, value]) => [element('dt', key), element('dd', value)]));
const number = (value) => value.toLocaleString('en');
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? '' : 's'}`;
const seconds = (ns) => (Math.floor(ns / 1e3) / 1e6).toFixed(6);
const clip = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const unitOf = (ns) => [[1e9, 's'], [1e6, 'ms'], [1e3, 'µs']].find(([scale]) => ns >= scale) ?? [1, 'ns'];

function duration(ns) {
  const [scale, unit] = unitOf(ns);
  return `${Number((ns / scale).toPrecision(3))} ${unit}`;
}

// Names take hues in turn, a golden angle apart.
const colours = new Map();
function colour(name) {
  if (!colours.has(name)) colours.set(name, `hsl(${(212 + colours.size * 137.5) % 360} 62% 72%)`);
  return colours.get(name);
}

function swatch(name) {
  const node = element('i.swatch');
  node.style.background = colour(name);
  return node;
}

// A record's values as `name=value`, for one line.
function inlineValues(record, separator) {
  return valuesOf(record).flatMap(([name, , shown], index) => [
    index ? separator : '', element('span.name', `${name}=`), element(shown.startsWith('<') ? 'span.bad' : 'span', clip(shown, 48)),
  ]);
}

// The chosen record, which every view shows.
const selection = {
  record: null,
  listeners: [],
  choose(record) {
    this.record = record;
    this.listeners.forEach((listener) => listener(record));
  },
};

// A list of any length, of which only the visible lines exist. `recordOf` says what choosing an item chooses.
class List {
  static LINE = 22;

  constructor(box, { cells, recordOf, isChosen, empty }) {
    Object.assign(this, { box, cells, recordOf, isChosen, empty, items: [], sheet: box.appendChild(element('div')) });
    box.onscroll = () => this.draw();
    box.onkeydown = (event) => this.step(event);
    new ResizeObserver(() => this.draw()).observe(box);
    selection.listeners.push(() => this.reveal());
  }

  show(items) {
    this.items = items;
    this.sheet.style.height = `${items.length * List.LINE}px`;
    this.draw();
  }

  draw() {
    const first = Math.floor(this.box.scrollTop / List.LINE);
    const lines = this.items.slice(first, first + Math.ceil(this.box.clientHeight / List.LINE) + 1).map((item, index) => {
      const line = element(this.isChosen(item) ? 'div.line.chosen' : 'div.line', this.cells(item).map((cell) => element('span', cell)));
      line.style.top = `${(first + index) * List.LINE}px`;
      line.onclick = () => this.recordOf(item) && selection.choose(this.recordOf(item));
      return line;
    });
    this.sheet.replaceChildren(...(this.items.length ? lines : [element('p.empty', this.empty)]));
  }

  // Scrolls to the chosen item if it is out of sight.
  reveal() {
    const { box } = this, top = this.items.findIndex(this.isChosen) * List.LINE;
    const lowest = top + List.LINE - box.clientHeight, nearest = clamp(box.scrollTop, lowest, top);
    if (top >= 0) box.scrollTop = Math.abs(nearest - box.scrollTop) > 2 * List.LINE ? (lowest + top) / 2 : nearest;
    this.draw();
  }

  step(event) {
    const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!direction) return;
    event.preventDefault();
    let index = this.items.findIndex(this.isChosen) + direction;
    while (this.items[index] && !this.recordOf(this.items[index])) index += direction;
    if (this.items[index]) selection.choose(this.recordOf(this.items[index]));
  }
}
