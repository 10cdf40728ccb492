// Puts the views together.

showHeader();
const [table, tree, timeline] = [new RecordTable(), new CallTree(), new Timeline()];
// Each is drawn when its tab is first opened.
const undrawn = { flames: showFlames, graphs: showGraphs, summary: showSummary };

function openTab(name) {
  for (const tab of document.querySelectorAll('[role=tab]')) {
    const own = tab.getAttribute('aria-controls');
    tab.setAttribute('aria-selected', own === name);
    tab.onclick = () => openTab(own);
    find(`#${own}`).hidden = own !== name;
  }
  const list = { records: table.list, calls: tree.list }[name];
  find('#detail').hidden = !list;
  list?.reveal();
  undrawn[name]?.(find(`#${name}`));
  delete undrawn[name];
}

function refresh() {
  applyFilter(find('#filter').value);
  [table, tree, timeline].forEach((view) => view.refresh());
  [table, tree].forEach((view) => view.list.reveal());
}

let typing;
find('#filter').oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(refresh, records.length / 1000);
};
selection.listeners.push((record) => showDetail(record, (piece) => timeline.zoomTo(piece)));

refresh();
openTab(records.length && !data.crash ? 'records' : 'summary');
if (records.length) selection.choose(records[0]);
