// The recording, unpacked from what data.rs wrote, and the filter box's language.

const data = JSON.parse(document.getElementById('data').textContent);
const textOf = (index) => data.texts[index];

const records = data.rows.map(([seq, time, vcpu, site, values, fields, stack]) => {
  const [probe, phase, where, addr, source] = site.map(textOf);
  return { seq, time, vcpu, probe, phase, where, addr, source, values, fields, stack, piece: null, matches: true };
});
const valuesOf = (record) => record.values.map((value) => value.map(textOf));
const fieldsOf = (record) => record.fields.map((field) => field.map(textOf));

// A track has its spans in order of start, each with its depth, and its moments in order of time.
// Its calls are the spans and the moments that are whole calls, as inlined ones are.
const tracks = data.tracks.map(({ name, rank }) => ({ name: textOf(name), rank, spans: [], moments: [] }));
{
  const bySeq = new Map(records.map((record) => [record.seq, record]));
  for (const [track, start, end, name, first, last, remark] of data.pieces) {
    const own = [first, last].map((seq) => bySeq.get(seq)).filter(Boolean);
    const piece = { start, end: end ?? start, isSpan: end !== null, name: textOf(name), records: own, remark, depth: 0 };
    own.forEach((record) => (record.piece = piece));
    tracks[track][piece.isSpan ? 'spans' : 'moments'].push(piece);
  }
  tracks.sort((a, b) => a.rank.map((part, index) => part - b.rank[index]).find(Boolean) ?? 0);
  for (const track of tracks) {
    track.moments.sort((a, b) => a.start - b.start);
    const open = [];
    track.spans.sort((a, b) => a.start - b.start);
    track.calls = [...track.spans, ...track.moments.filter((moment) => moment.remark)].sort((a, b) => a.start - b.start);
    for (const call of track.calls) {
      while (open.length && open.at(-1).end < call.end) open.pop();
      call.parent = open.at(-1);
      call.depth = open.length;
      if (call.isSpan) open.push(call);
    }
  }
}

const pieceMatches = (piece) => piece.records.some((record) => record.matches);

// The value or field of that name, as text.
function lookUp(record, name) {
  if (['seq', 'vcpu', 'probe', 'phase', 'where', 'addr'].includes(name)) return String(record[name]);
  if (name === 'time_ns') return String(record.time);
  const found = record.values.find(([key]) => textOf(key) === name) ?? record.fields.find(([key]) => textOf(key) === name);
  return found && textOf(found[2] ?? found[1]);
}

// Integers are BigInts, so that addresses keep all their bits; a pointer's symbol does not count. Anything else is text.
function comparable(shown) {
  const text = shown.replace(/^(0x[\da-f]+) <.*>$/, '$1');
  if (/^(-?\d+|0x[\da-f]+)$/i.test(text)) return BigInt(text);
  return /^-?\d+\.\d+$/.test(text) ? Number(text) : text.replace(/^"(.*)"$/, '$1').toLowerCase();
}

const COMPARISONS = {
  '=': (a, b) => a == b, '==': (a, b) => a == b, '!=': (a, b) => a != b,
  '<': (a, b) => a < b, '<=': (a, b) => a <= b, '>': (a, b) => a > b, '>=': (a, b) => a >= b,
};

function searchText(record) {
  const values = record.values.map(([name, , shown]) => `${textOf(name)}=${textOf(shown)}`);
  const rest = [...record.fields.filter(([name]) => !textOf(name).endsWith('_ns')).map((field) => field[1]), ...record.stack];
  return [record.probe, record.phase, record.where, record.addr, ...values, ...rest.map(textOf)].join(' ').toLowerCase();
}

// A word that a record contains, or a comparison. A leading minus negates either.
function compileTerm(term) {
  if (/^-./.test(term)) {
    const test = compileTerm(term.slice(1));
    return (record) => !test(record);
  }
  const [, name, operator, operand] = term.match(/^((?:->|[^=!<>"])+?)(==|!=|<=|>=|=|<|(?<!-)>)(.+)$/) ?? [];
  if (!operator) {
    const word = term.replace(/^"(.*)"$/, '$1').toLowerCase();
    return (record) => (record.searchText ??= searchText(record)).includes(word);
  }
  const wanted = comparable(operand);
  return (record) => {
    const found = lookUp(record, name);
    return found !== undefined && COMPARISONS[operator](comparable(found), wanted);
  };
}

// Sets `matches` on every record.
function applyFilter(text) {
  const terms = text.replace(/\s+(==|!=|<=|>=|=|<|>)\s+/g, '$1').match(/(?:"[^"]*"|\S)+/g) ?? [];
  const tests = terms.filter((term) => term !== '&&').map(compileTerm);
  for (const record of records) record.matches = tests.every((test) => test(record));
}
