// Puts the views together, and keeps their state in the address, so that a link, a reload and Back all restore it.

const DEFAULTS = { filter: '', find: '', view: '', sort: 'seq', item: '0', seq: '' };
const VIEWS = ['records', 'calls', 'flames', 'graphs', 'values', 'summary'];
const TYPING_PAUSE_MS = 250;
const boxes = { filter: find('#filter'), find: find('#find') };

const page = {
  state: { ...DEFAULTS },
  // Null while the filter has a mistake.
  filter: null,
  mistake: '',
  matching: [],
  // How many records have been tested.
  tested: 0,
  timeline: null,
  // Each view but the table is made when it is first opened, once all parts have come.
  views: { records: new RecordTable((sort) => page.go({ sort })) },
  // The views that show the present filter.
  fresh: new Set(),
  // The box whose last change is the newest entry of the history.
  editing: null,

  // Changes the state, as a new entry of the history unless it `replaces` the last.
  go(changes, replaces = false) {
    const next = { ...this.state, ...changes };
    if (Object.keys(next).every((key) => next[key] === this.state[key])) return;
    history[replaces ? 'replaceState' : 'pushState'](null, '', this.link(next));
    this.editing = null;
    this.restore(next);
  },

  link: (state) => `#${new URLSearchParams(Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key]))}`,

  restoreFromAddress(isFirst) {
    const given = new URLSearchParams(location.hash.slice(1));
    this.editing = null;
    this.restore(Object.fromEntries(Object.keys(DEFAULTS).map((key) => [key, given.get(key) ?? DEFAULTS[key]])), isFirst);
  },

  restore(next, isFirst = false) {
    const has = (key) => isFirst || next[key] !== this.state[key], [hasFilter, hasSort, hasItem] = [has('filter') || has('find'), has('sort'), has('item')];
    this.state = next;
    Object.entries(boxes).forEach(([key, box]) => box.value === next[key] || (box.value = next[key]));
    if (hasFilter) this.applyFilter();
    if (hasSort) this.fresh.delete('records');
    if (hasItem) ['flames', 'graphs', 'values'].forEach((name) => this.fresh.delete(name));
    this.show();
    if (hasSort && !isFirst) find('#records .list').scrollTop = 0;
  },

  applyFilter() {
    try {
      [this.filter, this.mistake] = [new Filter(this.state.filter, this.state.find), ''];
    } catch (error) {
      if (!(error instanceof Mistake)) throw error;
      [this.filter, this.mistake] = [null, error.message];
    }
    [this.matching, this.tested] = [[], 0];
    this.fresh.clear();
    this.testNewRecords();
    this.timeline?.refresh();
    showDetail(selection.record, (piece) => this.timeline.zoomTo(piece));
  },

  testNewRecords() {
    for (const { records } = model; this.tested < records.length; this.tested++) {
      const record = records[this.tested];
      record.matches = this.filter?.matches(record) ?? false;
      if (record.matches) this.matching.push(record);
    }
  },

  get view() {
    if (VIEWS.includes(this.state.view)) return this.state.view;
    return model.summary.crash || !model.summary.recorded ? 'summary' : 'records';
  },

  make(name, section) {
    const makers = {
      calls: () => new CallTree(), flames: () => showFlames(section, () => !this.filter?.isEmpty), graphs: () => showGraphs(section),
      values: () => showValues(section), summary: () => showSummary(section) ?? { refresh() {} },
    };
    const view = makers[name]();
    if (view.menu) view.menu.onchange = () => this.go({ item: String(view.menu.selectedIndex) });
    return view;
  },

  show(hasOnlyGrown = false) {
    const { view: name, matching, mistake, state } = this, all = counted(model.records.length, 'record');
    const count = mistake ? '' : matching.length < model.records.length ? `${number(matching.length)} of ${all}` : all;
    find('#count').textContent = count + (model.isLoaded ? '' : ' so far…');
    Object.assign(find('#mistake'), { textContent: printable(mistake), hidden: !mistake });
    boxes.filter.ariaInvalid = Boolean(mistake);
    for (const tab of document.querySelectorAll('[role=tab]')) {
      const own = tab.getAttribute('aria-controls');
      [tab.ariaSelected, find(`#${own}`).hidden] = [own === name, own !== name];
    }
    find('#detail').hidden = !['records', 'calls', 'values'].includes(name);
    if (model.isLoaded || name === 'summary') this.views[name] ??= this.make(name, find(`#${name}`));
    const view = this.views[name], empty = mistake ? 'The filter has a mistake.' : model.isLoaded ? 'No record matches.' : 'Loading…';
    if (view && !this.fresh.has(name)) view.refresh({ ...state, matching, empty, hasOnlyGrown });
    if (view) this.fresh.add(name);
    // A link's record may be yet to come.
    const wanted = recordAt(Number(state.seq)), isAwaited = !model.isLoaded && Number(state.seq) > (model.records.at(-1)?.seq ?? 0);
    const record = wanted?.matches ? wanted : isAwaited ? undefined : matching[0];
    this.isRestoring = true;
    if (record !== selection.record || !record) selection.choose(record);
    else if (!hasOnlyGrown) view?.list?.reveal();
    this.isRestoring = false;
  },

  takePart(kind) {
    if (kind === 'summary') showHeader();
    if (kind === 'vocabulary') this.restoreFromAddress(true);
    if (kind === 'end') {
      showNotices();
      this.timeline = new Timeline();
      this.timeline.refresh();
      showDetail(selection.record, (piece) => this.timeline.zoomTo(piece));
    }
    if (kind !== 'records' && kind !== 'end') return;
    // Otherwise the colours would depend on which view is opened first.
    if (!this.tested) model.records.forEach((record) => colour(record.name));
    this.testNewRecords();
    // Sorting again for each part would take longer than all the rest.
    if (this.state.sort === DEFAULTS.sort || kind === 'end') this.fresh.delete('records');
    this.show(true);
  },

  // Typing makes one entry of the history, until something else happens.
  edit(key) {
    clearTimeout(this.typing);
    if (boxes[key].value === this.state[key]) return;
    this.go({ [key]: boxes[key].value }, this.editing === key);
    this.editing = key;
  },
};

model.onPart = (kind) => page.takePart(kind);
addEventListener('popstate', () => page.restoreFromAddress(false));
document.querySelectorAll('[role=tab]').forEach((tab) => (tab.onclick = () => page.go({ view: tab.getAttribute('aria-controls'), item: DEFAULTS.item })));
for (const [key, box] of Object.entries(boxes)) {
  box.oninput = () => {
    clearTimeout(page.typing);
    page.typing = setTimeout(() => page.edit(key), TYPING_PAUSE_MS);
  };
  box.onchange = () => {
    page.edit(key);
    page.editing = null;
  };
}
selection.listeners.push((record) => {
  showDetail(record, (piece) => page.timeline.zoomTo(piece));
  if (page.isRestoring || !record) return;
  page.state.seq = String(record.seq);
  history.replaceState(null, '', page.link(page.state));
});
