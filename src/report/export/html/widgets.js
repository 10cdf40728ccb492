// What the views share. Text enters the page only as text nodes.

const find = (selector) => document.querySelector(selector);

// With each character that could hide or reorder text spelt out.
const printable = (text) => text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (letter) => (
  { '\n': '\\n', '\r': '\\r', '\t': '\\t' }[letter] ?? `\\u{${letter.codePointAt(0).toString(16)}}`));

// `element('p.hint', ...)` is a paragraph of that class.
function element(kind, ...children) {
  const [tag, ...classes] = kind.split('.');
  const node = document.createElement(tag);
  node.classList.add(...classes);
  children.flat(3).forEach((child) => node.append(typeof child === 'string' ? printable(child) : child));
  return node;
}

const button = (label, onclick) => Object.assign(element('button', label), { onclick });
const preformatted = (lines) => element('pre', lines.map((line) => element('div', line || ' ')));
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

// Without guestflow's own cost, and with `?` if that leaves it in doubt.
const netTime = (record) => (record?.net === undefined ? '' : duration(record.net) + (record.isInDoubt ? '?' : ''));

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
  return record.values.map(([{ name }, value], index) => [
    index ? separator : '', element('span.name', `${name}=`), element(value.k === '!' ? 'span.bad' : 'span', clip(shown(value), 200)),
  ]);
}

// Sizes `canvas` to its box, and gives its pen and the page's colours.
function prepareCanvas(canvas, width, height) {
  const style = getComputedStyle(canvas), pen = canvas.getContext('2d');
  const theme = Object.fromEntries(['ink', 'faint', 'paper', 'rule', 'mono', 'accent', 'bad'].map((name) => [name, style.getPropertyValue(`--${name}`)]));
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  pen.scale(devicePixelRatio, devicePixelRatio);
  return [Object.assign(pen, { font: theme.mono, textBaseline: 'middle' }), theme];
}

// Fills `section` with a menu of `items`. `draw` gets the chosen one, the stage and the rest of the toolbar.
class Gallery {
  constructor(section, items, label, draw, empty) {
    this.menu = element('select', items.map((item) => element('option', label(item))));
    const [tools, stage] = [element('div.buttons'), element('div.stage')];
    section.replaceChildren(...(items.length ? [element('div.toolbar.buttons', this.menu, tools), stage] : [element('p.empty', empty)]));
    this.draw = () => items.length && draw(items[this.menu.selectedIndex], stage, tools);
  }

  refresh({ item }) {
    this.menu.selectedIndex = clamp(Number(item) || 0, 0, this.menu.length - 1);
    this.draw();
  }
}

// The chosen record, which every view shows. It always matches the filter.
const selection = {
  record: undefined,
  listeners: [],
  choose(record) {
    this.record = record;
    this.listeners.forEach((listener) => listener(record));
  },
};
