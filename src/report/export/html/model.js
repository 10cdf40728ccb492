// The recording, put together from the parts that follow this script in the page.

const model = {
  summary: null, names: null, records: [], flames: [], graphs: [], graphsLeftOut: 0, passing: 0, warnings: [], isLoaded: false,
  // A track has its spans in order of start, each with its depth, and its moments in order of time.
  // Its calls are the spans and the moments that are whole calls, as inlined ones are.
  tracks: [],
  // Is told the kind of each part that has been taken in.
  onPart: null,
};

const unsigned = (number) => (number === undefined || number === null || number === '' ? undefined : { k: 'u', v: BigInt(number) });
const textual = (text) => (text === undefined || text === null ? undefined : { k: 't', v: text });
const MISSING = { k: '!' };

// A row as records.rs has written it, with what it shares in place of the indices of that.
class Record {
  static CELLS = { seq: 0, time_ns: 1, vcpu: 2, id: 5, parent: 6, duration_ns: 7, overhead_ns: 8 };
  static FIRST_VALUE = 10;

  constructor(row) {
    this.row = row;
    // The other record of a call, and what stands for it in the timeline.
    this.entered = this.returned = this.piece = null;
    this.matches = true;
  }

  get seq() { return Number(this.row[0]); }
  get time() { return Number(this.row[1]); }
  get vcpu() { return this.row[2]; }
  get site() { return this.row[3]; }
  get context() { return this.row[4]; }
  // For a call, the line that makes it.
  get source() { return this.context.source ?? this.site.source; }
  get duration() { return this.row[7] === '' ? undefined : Number(this.row[7]); }
  get net() { return this.duration && Math.max(this.duration - Number(this.row[8]), 0); }
  get isInDoubt() { return Number(this.row[9]) > this.net; }

  // Each capture with its value.
  get values() {
    const values = [];
    for (let at = Record.FIRST_VALUE; at < this.row.length; at += 2) values.push([model.names.captures[this.row[at]], this.valueAt(at + 1)]);
    return values;
  }

  valueAt(at) { return typeof this.row[at] === 'number' ? unsigned(this.row[at]) : this.row[at]; }

  // The first of its values that `paths` has, or the part of that at its path.
  captured(paths) {
    for (let at = Record.FIRST_VALUE; at < this.row.length; at += 2) {
      const path = paths.get(this.row[at]);
      if (path !== undefined) return path ? this.valueAt(at + 1).parts?.[path] ?? MISSING : this.valueAt(at + 1);
    }
    return undefined;
  }

  field(name) {
    switch (name) {
      case 'module': case 'probe': case 'phase': case 'symbol': case 'function': case 'file': return textual(this.site[name]);
      case 'addr': case 'line': return unsigned(this.site[name]);
      case 'caller': case 'comm': case 'range': case 'error': return textual(this.context[name]);
      case 'depth': case 'pid': case 'tid': case 'correlation': return unsigned(this.context[name]);
      case 'never_returned': case 'tracing_stopped': case 'stack_cut': return unsigned(this.context[name] ?? false);
      case 'net_ns': return this.row[7] === '' ? undefined : unsigned(BigInt(this.row[7]) > BigInt(this.row[8]) ? BigInt(this.row[7]) - BigInt(this.row[8]) : 0);
      default: return unsigned(this.row[Record.CELLS[name]]);
    }
  }

  // A marker's text, a console's line, a call's function, or else the probe.
  get name() {
    const { phase, probe, addr } = this.site, value = (wanted) => this.values.find(([{ name }]) => name === wanted)?.[1];
    if (phase === 'enter' || phase === 'return') return this.site.function ?? addr;
    const text = phase === 'marker' ? value('text') ?? value('op') : phase === 'event' ? value('line') : undefined;
    return text?.k === 't' ? text.v : probe;
  }
}

// The index of the first of `items` from `from` on for which `isPast` holds, as it does for all after that.
function firstPast(items, isPast, from = 0) {
  for (let to = items.length; from < to;) {
    const middle = (from + to) >> 1;
    if (isPast(items[middle])) to = middle;
    else from = middle + 1;
  }
  return from;
}

function recordAt(seq) {
  const record = model.records[firstPast(model.records, (other) => other.seq >= seq)];
  return record?.seq === seq ? record : undefined;
}

function revive(value) {
  if (value.k === 'f') value.v = Number(value.v);
  else if ('usve'.includes(value.k)) value.v = BigInt(value.v);
  Object.values(value.parts ?? {}).forEach(revive);
}

const openCalls = new Map(), lanes = new Map();

// The track of a task, or else of a vCPU. A task goes by its latest name.
function trackOf({ vcpu, context: { pid, tid, task } }, lane) {
  const key = tid ? `${pid}/${tid}/${lane}` : vcpu + lane * 2 ** 32;
  if (!lanes.has(key)) {
    const name = `vCPU ${vcpu}${lane ? ', overlapping' : ''}`;
    lanes.set(key, { name, rank: tid ? [1, pid, tid, lane] : [0, vcpu, 0, lane], spans: [], moments: [] });
  }
  const track = lanes.get(key);
  if (tid) track.name = lane ? `${task}, overlapping` : task;
  return track;
}

// Records are `first` and `last`, of which the page may lack one.
function addPiece(lane, start, length, first, last, remark = null, name = null) {
  const piece = { start, end: start + (length ?? 0), isSpan: length !== null, name: name ?? first.name, first, last, remark, depth: 0, parent: null };
  if (first) first.piece = piece;
  if (last) last.piece = piece;
  trackOf(first ?? last, lane)[piece.isSpan ? 'spans' : 'moments'].push(piece);
}

function nest(track) {
  const byStart = (a, b) => a.start - b.start, open = [];
  track.moments.sort(byStart);
  track.spans.sort(byStart);
  track.calls = track.spans.concat(track.moments.filter((moment) => moment.remark)).sort(byStart);
  for (const call of track.calls) {
    while (open.length && open.at(-1).end < call.end) open.pop();
    [call.parent, call.depth] = [open.at(-1), open.length];
    if (call.isSpan) open.push(call);
  }
}

const receivers = {
  summary(summary) { model.summary = summary; },
  vocabulary(vocabulary) { model.names = new Names(vocabulary); },
  flame([about, frames]) { model.flames.push({ ...about, frames }); },
  graphs(graphs) { [model.graphs, model.graphsLeftOut] = graphs; },

  records([pool, rows]) {
    for (const shared of pool) {
      if (shared.k) revive(shared);
      else if ('stack' in shared) shared.stack = pool[shared.stack];
    }
    for (const row of rows) {
      [row[3], row[4]] = [pool[row[3]], pool[row[4]]];
      for (let at = Record.FIRST_VALUE + 1; at < row.length; at += 2) if (row[at] < 0) row[at] = pool[-1 - row[at]];
      const record = new Record(row), { phase, probeNumber } = record.site, call = row[5] !== '' && `${row[5]} ${probeNumber}`;
      if (call && phase === 'enter' && !record.context.never_returned && !record.context.tracing_stopped) openCalls.set(call, record);
      if (call && phase === 'return' && openCalls.has(call)) {
        [record.entered, openCalls.get(call).returned] = [openCalls.get(call), record];
        openCalls.delete(call);
      }
      model.records.push(record);
    }
  },

  spans(spans) {
    for (const [lane, start, length, first, step, remark, name] of spans) {
      addPiece(lane, start, length, recordAt(first), step ? recordAt(first + step) : undefined, remark, name);
    }
  },

  end(end) {
    model.records.forEach((record) => record.piece || addPiece(0, record.time, null, record));
    model.tracks = [...lanes.values()].sort((a, b) => a.rank.map((part, index) => part - b.rank[index]).find(Boolean) ?? 0);
    model.tracks.forEach(nest);
    Object.assign(model, end, { isLoaded: true });
  },
};

// Takes in the JSON that stands before the calling script.
function receive(kind) {
  const holder = document.currentScript.previousElementSibling;
  receivers[kind](JSON.parse(holder.textContent));
  holder.remove();
  model.onPart(kind);
}
