// The table of records.

class RecordTable {
  constructor() {
    const widest = (key, least, most) => clamp(records.reduce((width, record) => Math.max(width, String(record[key]).length), 0), least, most);
    const widths = [widest('seq', 3, 20), seconds(records.at(-1)?.time ?? 0).length, 4, widest('probe', 5, 20) + 2, 6, widest('where', 5, 30)];
    find('#records').style.setProperty('--columns', widths.map((width) => `${width + 0.2}ch`).join(' '));
    this.list = new List(find('#records .list'), {
      cells: (record) => [
        record.seq, seconds(record.time), record.vcpu, [swatch(record.piece?.name ?? record.probe), record.probe],
        record.phase, record.where, inlineValues(record, ' '),
      ],
      recordOf: (record) => record,
      isChosen: (record) => record === selection.record,
      empty: 'No record matches.',
    });
  }

  refresh() {
    const shown = records.filter((record) => record.matches);
    const all = counted(records.length, 'record');
    find('#count').textContent = shown.length < records.length ? `${number(shown.length)} of ${all}` : all;
    this.list.show(shown);
  }
}
