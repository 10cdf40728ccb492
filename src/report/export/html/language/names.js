// What the names in a filter mean, as in src/report/filter/query.rs.

// Edits from one list of letters to another, where swapping two neighbours is one.
function editDistance(a, b) {
  const rows = [Array.from({ length: b.length + 1 }, (_, index) => index)];
  a.forEach((letter, i) => {
    const row = rows[i + 1] = [i + 1];
    b.forEach((other, j) => {
      const swapped = i && j && letter === b[j - 1] && a[i - 1] === other ? rows[i - 1][j - 1] + 1 : Infinity;
      row[j + 1] = Math.min(row[j] + 1, rows[i][j + 1] + 1, rows[i][j] + (letter === other ? 0 : 1), swapped);
    });
  });
  return rows[a.length][b.length];
}

function suggestion(wrong, candidates) {
  const head = (name) => [...[...name].slice(0, 64).join('').toLowerCase()], bytes = (letters) => new TextEncoder().encode(letters.join(''));
  const typed = head(wrong), isPath = typed.join('').includes('::');
  let [nearest, least, longest] = [undefined, Infinity, 0];
  for (const candidate of candidates) {
    const letters = head(isPath ? candidate : candidate.replace(/^.*::/s, ''));
    const distance = Math.abs(letters.length - typed.length) > least ? Infinity : editDistance(typed, letters);
    if (distance > least) continue;
    const [a, b] = [typed, letters].map(bytes);
    let shared = 0;
    while (shared < a.length && a[shared] === b[shared]) shared++;
    if (distance < least || shared > longest) [nearest, least, longest] = [candidate, distance, shared];
  }
  return nearest === undefined ? '' : `; did you mean \`${nearest}\`?`;
}

class Names {
  constructor(vocabulary) {
    Object.assign(this, vocabulary);
    this.normalized = this.captures.map(({ name }) => this.normalize(name));
  }

  // Without spaces, and with registers in lower case.
  normalize(text) {
    const lower = (word) => (/^\w+$/.test(word) && this.registers.includes(word.toLowerCase()) ? word.toLowerCase() : word);
    return text.replace(/[\p{Alphabetic}\p{N}_]+/gu, lower).replace(/\p{White_Space}/gu, '');
  }

  // For each capture that `text` names, the path to the part of it that is meant.
  captured(text) {
    const name = this.normalize(text), found = (pathIn) => new Map(this.normalized.map((known, index) => [index, pathIn(known, index)]).filter(([, path]) => path !== undefined));
    return [found((known) => (known === name ? '' : undefined)), found((known, index) => this.part(known, index, name))].find((paths) => paths.size);
  }

  part(whole, index, text) {
    const { parts } = this.captures[index], after = (prefix) => (text.startsWith(prefix) ? text.slice(prefix.length) : undefined);
    const through = whole.startsWith('*') ? after(`${whole.slice(1)}->`) : undefined;
    const path = after(whole) ?? after(`(${whole})`) ?? (through === undefined ? '' : `.${through}`);
    if (!parts || !path) return undefined;
    let [part, canonical] = [parts.at(-1), ''];
    for (const step of path.match(/.[^.[]*/gs)) {
      const [, position] = step.match(/^\[\+?(\d+)\]$/) ?? [], element = parts[part?.element];
      if (part?.members) part = parts[part.members.find(([name]) => step === `.${name}`)?.[1]];
      else if (element && position && BigInt(position) < 1n << 64n && (!part.size || position * element.size < part.size)) part = element;
      else return undefined;
      canonical += position ? `[${BigInt(position)}]` : step;
    }
    return part && canonical;
  }

  // An input, which is some captures or else a field of the record; or a constant.
  resolve(text) {
    const index = this.fields.indexOf(text);
    const captured = (index < 0 || index >= this.constantFields ? this.captured(text) : undefined) ?? (text.startsWith('values.') ? this.captured(text.slice(7)) : undefined);
    if (captured || index >= 0) return { captured: captured ?? new Map(), field: this.fields[index] };
    const [, addr] = this.symbols.find(([name]) => name.startsWith(text) && (name[text.length] ?? '(') === '(') ?? [];
    return addr && { constant: { k: 'u', v: BigInt(addr) } };
  }

  unknown(name) {
    const known = [...this.captures.map((capture) => capture.name), ...this.fields, ...this.symbols.map(([symbol]) => symbol)];
    return new Mistake(`\`${name}\` is not a captured value, a field or a symbol of this recording${suggestion(name, known)}`);
  }
}
