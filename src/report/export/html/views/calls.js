// Each track's calls and ranges as a tree that folds.

class CallTree {
  static DEEPEST_INDENT = 32;

  constructor() {
    this.folded = new Set();
    this.list = new List(find('#calls .list'), {
      cells: (item) => (item.spans ? ['', '', '', [this.twisty(item), element('b', item.name)]] : this.cells(item)),
      recordOf: matchIn,
      isChosen: (item) => item === selection.record?.piece,
    });
  }

  twisty(item) {
    const isLeaf = !item.spans && !this.parents.has(item);
    const twisty = element('span.twisty', isLeaf ? '' : this.folded.has(item) ? '▸' : '▾');
    twisty.style.marginLeft = `${Math.min((item.depth ?? -1) + 1, CallTree.DEEPEST_INDENT) * 16}px`;
    twisty.onclick = (event) => {
      event.stopPropagation();
      if (!this.folded.delete(item)) this.folded.add(item);
      this.refresh();
    };
    return twisty;
  }

  cells(span) {
    const [enter, leave] = ['enter', 'return'].map((phase) => [span.first, span.last].find((record) => record?.site.phase === phase));
    const call = ['(', enter ? inlineValues(enter, ', ') : '…', ')', leave?.values.length ? [' → ', inlineValues(leave, ', ')] : []];
    const text = [
      this.twisty(span), span.depth >= CallTree.DEEPEST_INDENT ? `[${span.depth}] ` : '', swatch(span.name), span.name,
      enter || leave ? call : element('span.hint', '  range'), span.remark ? element(span.isSpan ? 'span.bad' : 'span.hint', `  ${span.remark}`) : [],
    ];
    return [seconds(span.start), span.remark ? '' : duration(leave?.duration ?? span.end - span.start), netTime(leave), text.flat(4)];
  }

  // Shows the calls that match, under the calls around them.
  refresh() {
    const items = [];
    this.parents = new Set();
    for (const track of model.tracks) {
      const isWanted = (span) => this.parents.has(span) || matchIn(span);
      track.calls.toReversed().forEach((span) => isWanted(span) && this.parents.add(span.parent));
      const wanted = track.calls.filter(isWanted);
      if (wanted.length) items.push(track);
      let deepest = Infinity;
      for (const span of this.folded.has(track) ? [] : wanted) {
        if (span.depth > deepest) continue;
        deepest = this.folded.has(span) ? span.depth : Infinity;
        items.push(span);
      }
    }
    const hasCalls = model.tracks.some((track) => track.calls.length);
    this.list.show(items, hasCalls ? 'No call matches.' : 'There are no calls to show. A probe with when = "call" records them.');
  }
}
