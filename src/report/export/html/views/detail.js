// The chosen record: its line of source, its values with their fields and bytes, and its stack.

function hexDump(hex) {
  const WIDTH = 8, lines = [];
  for (let offset = 0; offset * 2 < hex.length; offset += WIDTH) {
    const bytes = hex.slice(offset * 2, (offset + WIDTH) * 2).match(/../g);
    const letters = bytes.map((byte) => parseInt(byte, 16)).map((code) => (code > 31 && code < 127 ? String.fromCharCode(code) : '.'));
    lines.push(`${offset.toString(16).padStart(4, '0')}  ${bytes.join(' ').padEnd(WIDTH * 3)} ${letters.join('')}`);
  }
  return element('dd.dump', preformatted(lines));
}

function bytesOf({ k, v }) {
  if (k === 'v') return v.toString(16).padStart(32, '0').match(/../g).reverse().join('');
  return k === 'b' ? v : k === 't' ? Array.from(new TextEncoder().encode(v), (byte) => byte.toString(16).padStart(2, '0')).join('') : '';
}

// A part that has parts unfolds when it is clicked.
function fieldTree(parts) {
  return element('ul.tree', parts.map(([key, part]) => {
    const name = element('span.name', typeof key === 'number' ? `[${key}]` : key);
    if (typeof part === 'string') return element('li', name, ' ', part);
    const folder = element('details', element('summary', name, ' ', clip(shown({ tree: part }), 32)));
    folder.addEventListener('toggle', () => folder.append(fieldTree(part)), { once: true });
    return element('li', folder);
  }));
}

function describeValue([{ name, type }, value]) {
  const hex = bytesOf(value), isSmall = value.k === 'u' && !value.shown && value.v > 9 && value.v < 2 ** 32 && !type?.endsWith('*');
  const text = value.tree ? '' : value.k === 'b' && !value.shown ? counted(hex.length / 2, 'byte') : shown(value);
  const remark = [isSmall ? `= ${value.v}` : '', type].filter(Boolean).join(', ');
  return [
    element('dt', name), element('dd', element(value.k === '!' ? 'span.bad' : 'span', text), element('span.hint', `${text && ' '}${remark}`)),
    value.tree ? element('dd.dump', fieldTree(value.tree)) : [], hex ? hexDump(hex) : [],
  ];
}

function factsOf(record) {
  const { site, context } = record, isCall = record.duration !== undefined;
  const facts = [
    ['time', `${(record.time / 1e9).toFixed(9)} s`], ['vcpu', record.vcpu], ['task', context.task], ['addr', site.addr], ['module', site.module],
    ['caller', context.calledFrom], ['duration', isCall ? duration(record.duration) : undefined],
    ['net', isCall ? netTime(record) + (record.isInDoubt ? " (guestflow's own cost leaves it in doubt)" : '') : undefined],
    ...['never_returned', 'tracing_stopped', 'range', 'correlation', 'error'].map((name) => [name, context[name]]),
  ];
  return facts.filter(([, value]) => value !== undefined).map(([name, value]) => [name, String(value)]);
}

function sourceOf({ site, context, source }) {
  const place = context.source ? `Called from ${context.calledFrom}` : site.file && `${site.file}:${site.line}`;
  return place ? [element('h3', 'Source'), element('p.hint', place), source ? element('code', source) : []] : [];
}

// `zoomTo` takes a piece of the timeline.
function showDetail(record, zoomTo) {
  if (!record) return find('#detail').replaceChildren(element('p.hint', 'No record is chosen.'));
  const { site, piece, context: { stack = [] } } = record, partner = [piece?.first, piece?.last].find((other) => other && other !== record);
  const section = (title, items, kind, each) => (items.length ? [element('h3', title), element(kind, items.map(each))] : []);
  const goOn = partner && button(`Go to its ${partner.site.phase}`, () => selection.choose(partner));
  if (partner && !partner.matches) Object.assign(goOn, { disabled: true, title: 'It does not match the filter' });
  find('#detail').replaceChildren(...[
    element('h2', `${site.phase} ${site.where}`),
    element('p.hint', `Record ${record.seq}, of the probe ${site.probe}`),
    element('div.buttons', piece ? button('Zoom to it', () => zoomTo(piece)) : [], goOn ?? []),
    sourceOf(record),
    section('Values', record.values, 'dl', describeValue),
    section('Values at its entry', record.entered?.values ?? [], 'dl', describeValue),
    section('Stack', stack, 'ol', ([frame, source]) => element('li', frame, source ? element('code', source) : [])),
    element('h3', 'Fields'), definitions(factsOf(record)),
  ].flat(2));
}
