// The tracks over time. A frame costs a binary search per pixel at most, however many records there are.

// The first of `pieces`, which do not overlap, that ends at or after `time`.
const firstEnding = (pieces, time, from) => firstPast(pieces, (piece) => piece.end >= time, from);

class Timeline {
  static ROW = 20;
  static AXIS = 26;
  static LEAST_NS = 20;

  constructor() {
    const { tracks, records, passing, summary } = model;
    this.box = find('#timeline');
    this.canvas = find('#timeline canvas');
    this.width = this.box.clientWidth;
    this.dragged = 0;
    this.rows = tracks.flatMap((track) => {
      const levels = [];
      track.spans.forEach((span) => (levels[span.depth] ??= []).push(span));
      return [...levels, track.moments].filter((pieces) => pieces.length).map((pieces, index) => ({ pieces, title: index ? '' : track.name }));
    });
    const first = this.rows.reduce((time, row) => Math.min(time, row.pieces[0].start), records[0]?.time ?? 0);
    const last = this.rows.reduce((time, row) => Math.max(time, row.pieces.at(-1).end), first);
    const margin = Math.max((last - first) / 100, Timeline.LEAST_NS);
    // What lies after the last record is unknown, not idle.
    const why = records.length < passing ? 'the page is cut here' : summary.isCut && 'the recording is cut here';
    this.cut = why && records.length ? { why, time: records.at(-1).time } : null;
    [this.from, this.to] = this.whole = [first - margin, last + margin * (this.cut ? 18 : 1)];
    if (this.cut) this.canvas.ariaDescription = `After ${seconds(this.cut.time)} s, ${why.replace(' here', '')}.`;
    this.gutter = 24 + 7.3 * clamp(tracks.reduce((width, track) => Math.max(width, track.name.length), 0), 6, 22);
    const height = Timeline.AXIS + this.rows.length * Timeline.ROW + 4;
    this.canvas.parentNode.style.height = `${height}px`;
    this.box.style.height = `${Math.min(height + 1, innerHeight * 0.38)}px`;
    this.listen();
  }

  listen() {
    const { canvas } = this;
    new ResizeObserver(() => this.schedule()).observe(this.box);
    matchMedia('(prefers-color-scheme: dark)').onchange = this.box.onscroll = () => this.schedule();
    selection.listeners.push((record) => this.reveal(record?.piece));
    find('#zoom-in').onclick = () => this.zoom(0.5);
    find('#zoom-out').onclick = () => this.zoom(2);
    find('#zoom-all').onclick = () => this.look(...this.whole);
    canvas.addEventListener('wheel', (event) => {
      event.preventDefault();
      this.pan(event.deltaX);
      this.zoom(1.003 ** clamp(event.deltaY, -300, 300), this.timeAt(event.offsetX));
    }, { passive: false });
    canvas.onkeydown = ({ key }) => {
      this.pan({ ArrowLeft: -100, ArrowRight: 100 }[key] ?? 0);
      this.zoom({ '+': 0.5, '=': 0.5, '-': 2 }[key] ?? 1);
    };
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.dragged = 0;
    };
    canvas.onpointermove = (event) => {
      this.explain(event.buttons ? null : this.pieceAt(event), event);
      if (!event.buttons) return;
      this.dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
      this.box.scrollTop -= event.movementY;
      this.pan(-event.movementX);
    };
    canvas.onpointerleave = () => this.explain(null);
    canvas.onclick = (event) => this.dragged < 4 && this.pieceAt(event) && selection.choose(matchIn(this.pieceAt(event)));
    canvas.ondblclick = (event) => this.pieceAt(event) && this.zoomTo(this.pieceAt(event));
  }

  get nsPerPixel() { return (this.to - this.from) / Math.max(this.width - this.gutter, 1); }
  timeAt(x) { return this.from + (x - this.gutter) * this.nsPerPixel; }
  xOf(time) { return this.gutter + (time - this.from) / this.nsPerPixel; }

  look(from, to) {
    const [first, last] = this.whole, length = clamp(to - from, Timeline.LEAST_NS, last - first);
    this.from = clamp((from + to - length) / 2, first, last - length);
    this.to = this.from + length;
    this.schedule();
  }

  pan(pixels) { this.look(this.timeAt(this.gutter + pixels), this.timeAt(this.width + pixels)); }

  zoom(factor, around = (this.from + this.to) / 2) {
    this.look(around + (this.from - around) * factor, around + (this.to - around) * factor);
  }

  zoomTo({ start, end }) {
    const margin = end > start ? (end - start) / 5 : (this.to - this.from) / 20;
    this.look(start - margin, end + margin);
  }

  reveal(piece) {
    if (piece && (piece.end < this.from || piece.start > this.to)) this.pan(this.xOf(piece.start) - (this.gutter + this.width) / 2);
    const top = this.rows.findIndex(({ pieces }) => piece && pieces[firstEnding(pieces, piece.end)] === piece) * Timeline.ROW;
    if (top >= 0) this.box.scrollTop = clamp(this.box.scrollTop, top + Timeline.AXIS + Timeline.ROW - this.box.clientHeight, top);
    this.schedule();
  }

  pieceAt({ offsetX: x, offsetY: y }) {
    const row = this.rows[Math.floor((y - Timeline.AXIS + this.box.scrollTop) / Timeline.ROW)];
    if (!row || x < this.gutter || y < Timeline.AXIS) return null;
    const time = this.timeAt(x), index = firstEnding(row.matching, time);
    const distance = (piece) => Math.max(piece.start - time, time - piece.end, 0) / this.nsPerPixel;
    return row.matching.slice(Math.max(index - 1, 0), index + 1).filter((piece) => distance(piece) < 5).sort((a, b) => distance(a) - distance(b))[0];
  }

  explain(piece, event) {
    const tip = find('#tip');
    tip.hidden = !piece;
    if (!piece) return;
    const record = piece.first ?? piece.last, values = record.values.map(([{ name }, value]) => `${name}=${clip(shown(value), 40)}`).join(' ');
    const net = piece.last?.net === undefined ? '' : `, net ${netTime(piece.last)}`;
    const length = piece.remark ?? (piece.isSpan ? duration(piece.end - piece.start) + net : record.site.phase);
    tip.textContent = printable(clip(`${piece.name} (${length}) ${values}`, 300));
    Object.assign(tip.style, { left: '0', top: `${event.clientY + 16}px` });
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
  }

  refresh() {
    this.rows.forEach((row) => (row.matching = row.pieces.filter(matchIn)));
    this.schedule();
  }

  schedule() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  draw() {
    const { box } = this, [width, height] = [this.width, this.height] = [box.clientWidth, box.clientHeight];
    const [pen, theme] = prepareCanvas(this.canvas, width, height);
    const first = Math.floor(box.scrollTop / Timeline.ROW);
    this.rows.slice(first, first + Math.ceil(height / Timeline.ROW)).forEach((row, index) => {
      this.drawRow(pen, theme, row, Timeline.AXIS + (first + index) * Timeline.ROW - box.scrollTop);
    });
    this.drawAxis(pen, theme);
    if (this.cut && this.cut.time <= this.to) this.drawCut(pen, theme);
  }

  drawCut(pen, theme) {
    const left = Math.max(this.xOf(this.cut.time) + 2, this.gutter);
    Object.assign(pen, { fillStyle: theme.paper, globalAlpha: 0.85 }).fillRect(left, 0, this.width - left, this.height);
    Object.assign(pen, { fillStyle: theme.bad, globalAlpha: 0.12 }).fillRect(left, 0, this.width - left, this.height);
    Object.assign(pen, { globalAlpha: 1 }).fillRect(left, 0, 2, this.height);
    pen.fillText(this.cut.why, left + 7, 14);
  }

  drawRow(pen, theme, row, top) {
    if (row.matching.length < row.pieces.length) {
      pen.globalAlpha = 0.18;
      this.drawPieces(pen, row.pieces, top);
      pen.globalAlpha = 1;
    }
    this.drawPieces(pen, row.matching, top);
    const chosen = selection.record?.piece;
    if (chosen && chosen.end >= this.from && chosen.start <= this.to && row.pieces[firstEnding(row.pieces, chosen.end)] === chosen) {
      const [left, right] = this.extent(chosen);
      Object.assign(pen, { strokeStyle: theme.ink, lineWidth: 2 }).strokeRect(left - 1, top + 2, right - left + 2, Timeline.ROW - 2);
    }
    Object.assign(pen, { fillStyle: theme.paper }).fillRect(0, top, this.gutter - 4, Timeline.ROW + 1);
    if (!row.title) return;
    Object.assign(pen, { fillStyle: theme.rule }).fillRect(0, top, this.width, 1);
    Object.assign(pen, { fillStyle: theme.ink }).fillText(clip(printable(row.title), 21), 14, top + 11);
  }

  extent(piece) {
    const [left, right] = [piece.start, piece.end].map((time) => clamp(this.xOf(time), this.gutter, this.width));
    return piece.isSpan ? [left, Math.max(right, left + 1)] : [left - 1.5, left + 1.5];
  }

  drawPieces(pen, pieces, top) {
    for (let index = firstEnding(pieces, this.from); pieces[index]?.start <= this.to;) {
      const piece = pieces[index], [left, right] = this.extent(piece), inset = piece.isSpan ? 2 : 5;
      pen.fillStyle = colour(piece.name);
      pen.fillRect(left, top + inset, right - left - (right - left > 4 ? 1 : 0), Timeline.ROW + 2 - 2 * inset);
      const letters = Math.floor((right - left - 8) / 7.3);
      if (letters > 2) {
        const name = printable(piece.name) + (piece.remark ? ` (${piece.remark})` : '');
        Object.assign(pen, { fillStyle: '#1a1a1a' }).fillText(name.length > letters ? clip(name, letters - 1) : name, left + 4, top + 12);
      }
      index = firstEnding(pieces, this.timeAt(right), index + 1);
    }
  }

  drawAxis(pen, theme) {
    const least = Math.max(this.nsPerPixel * 120, 1), decade = 10 ** Math.floor(Math.log10(least));
    const step = decade * [1, 2, 5, 10].find((factor) => decade * factor >= least), [scale, unit] = unitOf(this.to);
    const digits = Math.max(0, Math.ceil(Math.log10(scale / step)));
    Object.assign(pen, { fillStyle: theme.paper }).fillRect(0, 0, this.width, Timeline.AXIS);
    for (let tick = 0; tick * 120 <= this.width; tick++) {
      const time = (Math.ceil(Math.max(this.from, 0) / step) + tick) * step, x = Math.round(this.xOf(time));
      Object.assign(pen, { fillStyle: theme.rule }).fillRect(x, 6, 1, Timeline.AXIS - 6);
      Object.assign(pen, { fillStyle: theme.faint }).fillText(`${(time / scale).toFixed(digits)} ${unit}`, x + 5, 14);
    }
  }
}
