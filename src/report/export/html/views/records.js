// The table of records.

class RecordTable {
  // What each column sorts by. Records that lack it come last.
  static KEYS = {
    seq: (record) => record.seq, time: (record) => record.time, vcpu: (record) => record.vcpu, probe: (record) => record.site.probe,
    phase: (record) => record.site.phase, where: (record) => record.site.where, net: (record) => record.net,
    values: (record) => record.values[0]?.[1].v,
  };

  // `onSort` gets a column's name, with `-` before it for the greatest first.
  constructor(onSort) {
    this.headings = [...document.querySelectorAll('#records .heading button')];
    this.headings.forEach((heading) => (heading.onclick = () => onSort(`${heading.ariaSort === 'ascending' ? '-' : ''}${heading.value}`)));
    this.list = new List(find('#records .list'), {
      cells: (record) => this.cells(record), recordOf: (record) => record, isChosen: (record) => record === selection.record,
    });
  }

  // A return that stands for its call has the call's arguments too.
  cells(record) {
    const { site, entered } = record, borrowed = entered?.values.length && !entered.matches ? ['(', inlineValues(entered, ' '), ') '] : [];
    const source = record.source ? element('span.source', `  ${record.source}`) : [];
    return [
      record.seq, seconds(record.time), record.vcpu, [swatch(record.name), site.probe], site.phase, site.where, netTime(record),
      [borrowed, inlineValues(record, ' '), source].flat(3),
    ];
  }

  fitColumns() {
    const { records } = model, last = records.at(-1), some = records.filter((_, index) => index < 2000 || index % 97 === 0);
    const widest = (key, least, most) => clamp(Math.max(...some.map(({ site }) => site[key].length), 0), least, most);
    const widths = [Math.max(String(last?.seq).length, 5), seconds(last?.time ?? 0).length, 6, widest('probe', 5, 20) + 2, 7, widest('where', 7, 30), 8];
    find('#records').style.setProperty('--columns', widths.map((width) => `${width + 0.2}ch`).join(' '));
  }

  static sorted(records, column, sign) {
    const keyed = records.map((record) => [RecordTable.KEYS[column](record), record]), rank = (key) => (key === undefined ? 2 : Number(typeof key === 'string'));
    return keyed.sort(([a], [b]) => rank(a) - rank(b) || sign * (a < b ? -1 : a > b ? 1 : 0)).map(([, record]) => record);
  }

  refresh({ sort, matching, empty, hasOnlyGrown }) {
    const [asked, sign] = sort.startsWith('-') ? [sort.slice(1), -1] : [sort, 1], column = Object.hasOwn(RecordTable.KEYS, asked) ? asked : 'seq';
    const isInOrder = column === 'seq' && sign > 0;
    this.headings.forEach((heading) => (heading.ariaSort = heading.value !== column ? null : sign > 0 ? 'ascending' : 'descending'));
    this.fitColumns();
    this.list.show(isInOrder ? matching : RecordTable.sorted(matching, column, sign), empty, hasOnlyGrown && isInOrder);
  }
}
