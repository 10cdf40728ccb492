// How the recording was made and how it ended, and each probe's account.

function showHeader() {
  const { summary } = model;
  document.title = `${printable(summary.name)} – guestflow`;
  find('#name').textContent = printable(summary.name);
  const hits = summary.accounts.reduce((sum, [, , , counts]) => sum + counts[2], 0);
  const totals = [counted(summary.accounts.length, 'probe'), counted(hits, 'hit'), counted(summary.recorded, 'record')].join(', ');
  find('#ending').append(element(summary.crash ? 'b.bad' : 'span', `${summary.ending}. `), element('span.hint', `${totals}.`));
}

function showNotices() {
  const { summary, records, passing } = model, notices = [...model.warnings];
  if (passing < summary.recorded) {
    notices.push(`The export's filters kept ${number(passing)} of ${counted(summary.recorded, 'record')}.`);
  }
  if (records.length < passing) {
    notices.push(`This page holds the first ${number(records.length)} records and leaves out ${number(passing - records.length)}; `
      + `export with --seq ${records.at(-1).seq + 1}.. for the next. Flow graphs, and flame graphs without a filter, count them all.`);
  }
  find('#notices').append(...notices.map((notice) => element('p', notice)));
}

function showSummary(section) {
  const { summary } = model;
  const row = (kind, cells) => element('tr', cells.map((cell) => element(kind, cell)));
  const accounts = summary.accounts.map(([name, module, mechanism, [sites, armed, ...counts], remark]) => {
    return row('td', [name, module, mechanism, `${number(armed)}/${number(sites)}`, ...counts.map(number), remark]);
  });
  const headings = ['Probe', 'Module', 'By', 'Armed', 'Hits', 'Recorded', 'Filtered', 'Evicted', 'Dropped', ''];
  section.replaceChildren(
    element('h3', 'Accounts'), element('table', row('th', headings), accounts),
    ...(summary.crash ? [element('h3', 'Crash'), preformatted(summary.crash.split('\n'))] : []),
    ...(summary.notes.length ? [element('h3', 'Notes'), element('div', summary.notes.map((note) => element('p', note)))] : []),
    element('h3', 'Run'), definitions(summary.facts),
  );
}
