// Which records match: those that pass the filter, as with `--where`, and contain the text to find.

// A value as tables show it.
function shown(value) {
  const spell = (part) => (typeof part === 'string' ? part : typeof part[0]?.[0] === 'number'
    ? `[${part.map(([, element]) => spell(element)).join(', ')}]` : `{${part.map(([name, member]) => `${name}=${spell(member)}`).join(', ')}}`);
  if (value.tree) return value.shown ??= spell(value.tree);
  return value.shown ?? (value.k === 'u' ? `0x${value.v.toString(16)}` : String(value.v));
}

class Filter {
  // It throws a Mistake.
  constructor(text = '', wanted = '') {
    this.evaluate = text.trim() ? compile(text, model.names) : null;
    this.wanted = wanted.trim().toLowerCase();
    this.isEmpty = !this.evaluate && !this.wanted;
    this.contains = new Map();
  }

  matches(record) { return (!this.evaluate || this.passes(record)) && (!this.wanted || this.isFoundIn(record)); }

  // A return sees its entry's values, but is not listed for them where the entry is.
  passes(record) {
    const { evaluate } = this, { entered } = record;
    return holds(evaluate(record, entered)) && !(entered && holds(evaluate(entered)) && !holds(evaluate(record)));
  }

  isFoundIn({ site, context, values }) {
    const has = (text) => Boolean(text) && text.toLowerCase().includes(this.wanted);
    const remembered = (shared, texts) => this.contains.get(shared) ?? this.contains.set(shared, texts().some(has)).get(shared);
    return remembered(site, () => [site.probe, site.phase, site.where, site.addr, site.source])
      || remembered(context, () => [context.task, context.calledFrom, context.source, context.range, context.error, ...(context.stack ?? []).map(([frame]) => frame)])
      || values.some(([{ name }, value]) => has(`${name}=${shown(value)}`));
  }
}

// The first matching record of a call or a range.
const matchIn = ({ first, last }) => (first?.matches ? first : last?.matches ? last : undefined);
