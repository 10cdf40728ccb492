// A number over time, in the records that match. Watched values come first.

const isNumeric = (value) => 'usef'.includes(value.k) && Number.isFinite(Number(value.v));

// Each probe's numbers, and the numbers within its structs: the captures that have each, and the path into those.
function findSeries() {
  const MAX_PARTS = 64, MAX_SERIES = 2000, series = new Map(), seen = new Map();
  for (const record of model.records) {
    const { site, row } = record;
    if (!seen.has(site.probeNumber)) seen.set(site.probeNumber, new Set());
    for (let at = Record.FIRST_VALUE, known = seen.get(site.probeNumber); at < row.length && series.size < MAX_SERIES; at += 2) {
      if (known.has(row[at]) || row[at + 1].k === '!') continue;
      known.add(row[at]);
      const value = record.valueAt(at + 1), { name } = model.names.captures[row[at]];
      for (const [path] of (value.parts ? Object.entries(value.parts).reverse() : [['', value]]).filter(([, part]) => isNumeric(part)).slice(0, MAX_PARTS)) {
        const label = `${site.probe}: ${name.startsWith('*') && path ? `(${name})` : name}${path}`, isWatched = name === 'new' && ['write', 'read'].includes(site.phase);
        if (!series.has(label)) series.set(label, { label, probe: site.probeNumber, paths: new Map(), isWatched });
        series.get(label).paths.set(row[at], path);
      }
    }
  }
  return [...series.values()].sort((a, b) => b.isWatched - a.isWatched);
}

function drawSeries({ probe, paths, isWatched }, stage, tools) {
  const valueOf = (record) => record.site.probeNumber === probe && record.matches && record.captured(paths);
  const records = model.records.filter((record) => valueOf(record) && isNumeric(valueOf(record)));
  tools.replaceChildren(element('span.hint', `${counted(records.length, 'value')}. A click chooses the nearest.`));
  if (!records.length) return stage.replaceChildren(element('p.empty', 'No record that matches has this value.'));
  const numbers = records.map((record) => valueOf(record).v), least = numbers.reduce((a, b) => (b < a ? b : a)), most = numbers.reduce((a, b) => (b > a ? b : a));
  const [canvas, from, to] = [element('canvas'), records[0].time, records.at(-1).time];
  stage.replaceChildren(canvas);
  const [width, height] = [stage.clientWidth, stage.clientHeight - 4], labels = [most, least].map((v) => shown({ k: valueOf(records[0]).k, v }));
  const [left, right, top, bottom] = [24 + 7.3 * Math.max(...labels.map((label) => label.length)), width - 20, 20, height - 30];
  // The difference of two addresses is exact before it becomes a float.
  const above = (v) => (typeof v === typeof least ? Number(v - least) : Number(v) - Number(least));
  const xs = records.map(({ time }) => left + ((time - from) / (to - from || 1)) * (right - left));
  const ys = numbers.map((v) => bottom - (above(most) ? above(v) / above(most) : 0.5) * (bottom - top));
  canvas.ariaLabel = `From ${labels[1]} to ${labels[0]}`;
  canvas.redraw = () => {
    const [pen, theme] = prepareCanvas(canvas, width, height), chosen = records.indexOf(selection.record);
    pen.fillStyle = theme.rule;
    [top, bottom].forEach((y) => pen.fillRect(left, y, right - left, 1));
    pen.fillStyle = theme.faint;
    [top, bottom].forEach((y, index) => pen.fillText(labels[index], 14, y));
    pen.fillText(`${seconds(from)} s`, left, bottom + 16);
    Object.assign(pen, { textAlign: 'right' }).fillText(`${seconds(to)} s`, right, bottom + 16);
    pen.fillStyle = theme.accent;
    // Each pixel is drawn once. Only a watched value is known to last until the next record.
    const drawn = new Set();
    xs.forEach((x, index) => {
      const y = ys[index], pixel = Math.round(x) * 8192 + Math.round(y), size = records.length > 2000 ? 2 : 5;
      if (isWatched && index && xs[index - 1] < x - 1) pen.fillRect(xs[index - 1], ys[index - 1], x - xs[index - 1], 1);
      if (drawn.has(pixel)) return;
      drawn.add(pixel);
      if (isWatched && index) pen.fillRect(x, Math.min(y, ys[index - 1]), 1, Math.abs(y - ys[index - 1]));
      pen.fillRect(x - size / 2, y - size / 2, size, size);
    });
    if (chosen >= 0) Object.assign(pen, { strokeStyle: theme.ink, lineWidth: 2 }).strokeRect(xs[chosen] - 6, ys[chosen] - 6, 12, 12);
  };
  canvas.onclick = ({ offsetX, offsetY }) => {
    const distance = (index) => Math.hypot(xs[index] - offsetX, ys[index] - offsetY);
    selection.choose(records[xs.reduce((nearest, _, index) => (distance(index) < distance(nearest) ? index : nearest), 0)]);
  };
  canvas.redraw();
}

function showValues(section) {
  const gallery = new Gallery(section, findSeries(), ({ label }) => clip(label, 80), drawSeries, 'No record has a number. A watchpoint or a capture records some.');
  selection.listeners.push(() => section.hidden || section.querySelector('canvas')?.redraw());
  addEventListener('resize', () => section.hidden || gallery.draw());
  return gallery;
}
