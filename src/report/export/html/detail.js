// The chosen record: its values, their bytes, and its stack.

function hexDump(hex) {
  const WIDTH = 8, lines = [];
  for (let offset = 0; offset * 2 < hex.length; offset += WIDTH) {
    const bytes = hex.slice(offset * 2, (offset + WIDTH) * 2).match(/../g);
    const letters = bytes.map((byte) => parseInt(byte, 16)).map((code) => (code > 31 && code < 127 ? String.fromCharCode(code) : '.'));
    lines.push(`${offset.toString(16).padStart(4, '0')}  ${bytes.join(' ').padEnd(WIDTH * 3)} ${letters.join('')}`);
  }
  return element('dd.dump', element('pre', lines.join('\n')));
}

function describeValue([name, type, shown, hex]) {
  const isBytes = shown === hex, isSmall = /^0x[\da-f]{1,8}$/.test(shown) && Number(shown) > 9;
  const value = element(shown.startsWith('<') ? 'span.bad' : 'span', isBytes ? counted(hex.length / 2, 'byte') : shown);
  const remark = [isSmall ? `= ${Number(shown)}` : '', ['bytes', 'fault'].includes(type) ? '' : type].filter(Boolean).join(', ');
  return [element('dt', name), element('dd', value, element('span.hint', ` ${remark}`)), hex ? hexDump(hex) : []].flat();
}

function showDetail(record, zoomTo) {
  const { piece } = record, partner = piece?.records.find((other) => other !== record);
  const fields = fieldsOf(record).map(([name, text]) => (name.endsWith('_ns') ? [name.slice(0, -3), duration(Number(text))] : [name, text]));
  const facts = [['time', `${(record.time / 1e9).toFixed(9)} s`], ['vcpu', record.vcpu], ['addr', record.addr], ['source', record.source]];
  const section = (title, items, body) => (items.length ? [element('h3', title), body] : []);
  find('#detail').replaceChildren(
    element('h2', `${record.phase} ${record.where}`),
    element('p.hint', `Record ${record.seq}, of the probe ${record.probe}`),
    element('div.buttons',
      piece ? button('Zoom to it', () => zoomTo(piece)) : [],
      partner ? button(`Go to its ${partner.phase}`, () => selection.choose(partner)) : []),
    ...section('Values', record.values, element('dl', valuesOf(record).flatMap(describeValue))),
    ...section('Stack', record.stack, element('ol', record.stack.map((frame) => element('li', textOf(frame))))),
    element('h3', 'Fields'),
    definitions([...facts, ...fields].filter(([, value]) => value !== '')),
  );
}
