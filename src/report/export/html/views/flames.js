// Flame graphs. Without a filter they count every record that was exported, and with one, the page's that match.

// Each frame that has any weight, as its depth, the weight to its left, its own with its callees', and its name.
function layOutFlame({ frames, isTime }, isFiltered) {
  const matching = (shares) => {
    let [sum, index] = [0, 0];
    for (let at = 0; at < shares.length; at += isTime ? 2 : 1) {
      const record = model.records[index += shares[at]];
      if (record.matches || record.returned?.matches) sum += isTime ? shares[at + 1] : 1;
    }
    return Math.max(sum, 0);
  };
  // A frame comes after its parent.
  const nodes = frames.map(([, name, own, shares]) => ({ name, total: isFiltered ? matching(shares) : own, children: [] }));
  for (let index = nodes.length - 1; index > 0; index--) {
    const [node, parent] = [nodes[index], nodes[frames[index][0]]];
    parent.total += node.total;
    if (node.total) parent.children.push(node);
  }
  const placed = [[0, 0, nodes[0].total, nodes[0].name, nodes[0].children]];
  for (const [depth, start, , , children] of placed) {
    children.sort((a, b) => orderTexts(a.name, b.name)).reduce((left, child) => {
      placed.push([depth + 1, left, child.total, child.name, child.children]);
      return left + child.total;
    }, start);
  }
  return placed;
}

function drawFlame(flame, frames, stage, tools, [focusDepth, from, length] = frames[0]) {
  const ROW = 20, all = frames[0][2], amount = flame.isTime ? duration : number;
  const visible = frames.filter(([, left, total]) => left < from + length && left + total > from && total > length / 2000);
  const sheet = element('div.flame', visible.map((frame) => {
    const [depth, left, total, name] = frame, box = element('div', total > length / 50 ? name : '');
    box.title = `${printable(name)}: ${amount(total)}, ${((total * 100) / all).toFixed(1)}%`;
    box.onclick = () => drawFlame(flame, frames, stage, tools, frame);
    Object.assign(box.style, {
      top: `${depth * ROW}px`, left: `${(Math.max(left - from, 0) * 100) / length}%`, width: `${Math.min((total * 100) / length, 100)}%`,
      background: depth ? colour(name) : '#cfd5de', opacity: depth < focusDepth ? 0.55 : 1,
    });
    return box;
  }));
  stage.replaceChildren(all ? sheet : element('p.empty', 'No record that matches has this weight.'));
  const hint = element('span.hint', `${amount(length)} across. Callers are above; click a frame to widen it. The narrowest are not drawn.`);
  tools.replaceChildren(hint, flame.doubt ? element('span.bad', `${flame.doubt}.`) : '');
}

function showFlames(section, isFiltered) {
  const draw = (flame, stage, tools) => drawFlame(flame, layOutFlame(flame, isFiltered()), stage, tools);
  return new Gallery(section, model.flames, (flame) => `Width: ${flame.meaning}`, draw, 'There are no records to add up.');
}
