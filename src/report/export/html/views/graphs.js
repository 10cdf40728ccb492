// Flow graphs, each with its hottest blocks. They count every hit that was exported, whatever the filter box says.

function drawGraph(graph, stage, tools) {
  const leftOut = model.graphsLeftOut ? `${counted(model.graphsLeftOut, 'quieter function')} left out; guestflow graph draws any.` : '';
  tools.replaceChildren(element('span.hint', `The filter box does not change these counts. ${leftOut}`));
  if (!graph.svg) return stage.replaceChildren(element('p.empty', 'This graph is too large to draw. guestflow graph writes it as DOT.'));
  const svg = new DOMParser().parseFromString(graph.svg, 'image/svg+xml').documentElement;
  const { width, height } = svg.viewBox.baseVal, frame = element('div.picture');
  // The picture's styles must not reach the page.
  frame.attachShadow({ mode: 'open' }).append(svg);
  const blocks = svg.querySelectorAll('.block'), goTo = (index) => {
    blocks.forEach((block, own) => (block.style.filter = own === index ? 'drop-shadow(0 0 7px #1f62c4)' : ''));
    blocks[index].scrollIntoView({ block: 'center', inline: 'center' });
  };
  const hottest = graph.hottest.map(([index, count, label]) => button([element('b', number(count)), ` ${label}`], () => goTo(index)));
  stage.replaceChildren(frame, element('div.hottest', element('h3', 'Hottest blocks'), hottest));
  let scale = 1;
  const zoom = (factor) => {
    const [x, y] = [frame.scrollLeft + frame.clientWidth / 2, frame.scrollTop];
    scale *= factor;
    Object.assign(svg.style, { display: 'block', margin: 'auto', width: `${width * scale}px`, height: `${height * scale}px` });
    frame.scrollTo(x * factor - frame.clientWidth / 2, y * factor);
  };
  const fit = () => zoom(Math.min(frame.clientWidth / width, frame.clientHeight / height, 1) / scale);
  tools.prepend(button('−', () => zoom(1 / 1.4)), button('+', () => zoom(1.4)), button('Fit', fit));
  zoom(clamp((frame.clientWidth - 20) / width, 0.6, 1));
  goTo(graph.hottest[0]?.[0] ?? 0);
}

const showGraphs = (section) => new Gallery(
  section, model.graphs, ({ name, ran, blocks }) => `${clip(name, 80)}: ${ran} of ${counted(blocks, 'block')} ran`, drawGraph,
  'There are no flow graphs. A probe with when = "blocks" stores them.',
);
