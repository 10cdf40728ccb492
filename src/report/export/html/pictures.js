// Flame graphs and flow graphs. They count every record that passed the export's filters, and ignore the filter box.

// Fills `section` with a menu of `items`, and calls `draw` with the chosen one, the stage and the rest of the toolbar.
function gallery(section, items, label, draw, empty) {
  if (!items.length) return section.replaceChildren(element('p.empty', empty));
  const menu = element('select', items.map((item) => element('option', label(item))));
  const [tools, stage] = [element('div.buttons'), element('div.stage')];
  section.replaceChildren(element('div.toolbar.buttons', menu, tools), stage);
  menu.onchange = () => draw(items[menu.selectedIndex], stage, tools);
  menu.onchange();
}

function drawFlame(flame, stage, tools, [focusDepth, from, length] = flame.frames[0]) {
  const ROW = 20, all = flame.frames[0][2], amount = flame.is_time ? duration : number;
  const shown = flame.frames.filter(([, left, total]) => left < from + length && left + total > from && total > length / 2000);
  const sheet = element('div.flame', shown.map((frame) => {
    const [depth, left, total, name] = frame, box = element('div', total > length / 50 ? textOf(name) : '');
    box.title = `${textOf(name)}: ${amount(total)}, ${((total * 100) / all).toFixed(1)}%`;
    box.onclick = () => drawFlame(flame, stage, tools, frame);
    Object.assign(box.style, {
      top: `${depth * ROW}px`, left: `${(Math.max(left - from, 0) * 100) / length}%`, width: `${Math.min((total * 100) / length, 100)}%`,
      background: depth ? colour(textOf(name)) : '#cfd5de', opacity: depth < focusDepth ? 0.55 : 1,
    });
    return box;
  }));
  stage.replaceChildren(sheet);
  tools.replaceChildren(element('span.hint', `${amount(length)} across. Callers are above; click a frame to widen it. Those under 0.01% are not drawn.`));
}

function drawGraph(graph, stage, tools) {
  const leftOut = data.graphs_left_out ? `${counted(data.graphs_left_out, 'quieter function')} left out; guestflow graph draws any.` : '';
  tools.replaceChildren(element('span.hint', leftOut));
  if (!graph.svg) return stage.replaceChildren(element('p.empty', 'This graph is too large to draw. guestflow graph writes it as DOT.'));
  const svg = new DOMParser().parseFromString(graph.svg, 'image/svg+xml').documentElement;
  const { width, height } = svg.viewBox.baseVal, frame = element('div');
  // The picture's styles must not reach the page.
  frame.attachShadow({ mode: 'open' }).append(svg);
  stage.replaceChildren(frame);
  let scale = 1;
  const zoom = (factor) => {
    const [x, y] = [stage.scrollLeft + stage.clientWidth / 2, stage.scrollTop];
    scale *= factor;
    Object.assign(svg.style, { display: 'block', margin: 'auto', width: `${width * scale}px`, height: `${height * scale}px` });
    stage.scrollTo(x * factor - stage.clientWidth / 2, y * factor);
  };
  const fit = () => zoom(Math.min(stage.clientWidth / width, stage.clientHeight / height, 1) / scale);
  tools.prepend(button('−', () => zoom(1 / 1.4)), button('+', () => zoom(1.4)), button('Fit', fit));
  zoom(clamp((stage.clientWidth - 20) / width, 0.6, 1));
  svg.querySelector('.block')?.scrollIntoView({ block: 'nearest', inline: 'nearest' });
}

const showFlames = (section) => gallery(section, data.flames, (flame) => `Width: ${flame.meaning}`, drawFlame, 'There are no records to add up.');

const showGraphs = (section) => gallery(
  section, data.graphs, ({ name, ran, blocks }) => `${clip(textOf(name), 80)}: ${ran} of ${counted(blocks, 'block')} ran`, drawGraph,
  'There are no flow graphs. A probe with when = "blocks" stores them.',
);
