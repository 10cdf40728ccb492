// How the recording was made and how it ended, and each probe's account.

function showHeader() {
  document.title = `${data.name} – guestflow`;
  find('#name').textContent = data.name;
  const hits = data.accounts.reduce((sum, [, , , counts]) => sum + counts[2], 0);
  const totals = [counted(data.accounts.length, 'probe'), counted(hits, 'hit'), counted(data.recorded, 'record')].join(', ');
  find('#ending').append(element(data.crash ? 'b.bad' : 'span', `${data.ending}. `), element('span.hint', `${totals}.`));
  const notices = [...data.warnings];
  if (data.passing < data.recorded) {
    notices.push(`The export's filters kept ${number(data.passing)} of ${counted(data.recorded, 'record')}.`);
  }
  if (records.length < data.passing) {
    notices.push(`This page holds the first ${number(records.length)} records and leaves out ${number(data.passing - records.length)}; `
      + `export with --seq ${records.at(-1).seq + 1}.. for the next. Flame graphs and flow graphs count them all.`);
  }
  find('#notices').append(...notices.map((notice) => element('p', notice)));
}

function showSummary(section) {
  const row = (kind, cells) => element('tr', cells.map((cell) => element(kind, cell)));
  const accounts = data.accounts.map(([name, module, mechanism, [sites, armed, ...counts], remark]) => {
    return row('td', [name, module, mechanism, `${number(armed)}/${number(sites)}`, ...counts.map(number), remark]);
  });
  const headings = ['Probe', 'Module', 'By', 'Armed', 'Hits', 'Recorded', 'Filtered', 'Evicted', 'Dropped', ''];
  section.replaceChildren(
    element('h3', 'Accounts'), element('table', row('th', headings), accounts),
    ...(data.crash ? [element('h3', 'Crash'), element('pre', data.crash)] : []),
    ...(data.notes.length ? [element('h3', 'Notes'), element('div', data.notes.map((note) => element('p', note)))] : []),
    element('h3', 'Run'), definitions(data.facts),
  );
}
