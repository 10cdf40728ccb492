// A list of any length, of which only the visible lines exist. `recordOf` says what choosing an item chooses.

class List {
  static LINE = 22;
  // Browsers cap the height of an element, so a longer list scrolls by more than a pixel at a time.
  static MAX_HEIGHT = 8e6;

  constructor(box, { cells, recordOf, isChosen }) {
    Object.assign(this, { box, cells, recordOf, isChosen, items: [], lines: new Map(), sheet: box.appendChild(element('div')) });
    box.onscroll = () => this.draw();
    box.onkeydown = (event) => this.step(event);
    new ResizeObserver(() => this.draw()).observe(box);
    selection.listeners.push(() => this.reveal());
  }

  // `empty` is what to say if there are no items. Lines are made afresh unless the items have only grown.
  show(items, empty, hasOnlyGrown = false) {
    if (!hasOnlyGrown || !this.lines.size) {
      this.lines.clear();
      this.sheet.replaceChildren(...(items.length ? [] : [element('p.empty', empty)]));
    }
    this.items = items;
    this.sheet.style.height = `${Math.min(items.length * List.LINE, List.MAX_HEIGHT)}px`;
    this.draw();
  }

  get scale() {
    const height = this.items.length * List.LINE, { clientHeight } = this.box;
    return height > List.MAX_HEIGHT ? (height - clientHeight) / (List.MAX_HEIGHT - clientHeight) : 1;
  }

  // Lines that stay in sight stay in the page, and so does any text that is selected in them.
  draw() {
    const { box, lines } = this, top = box.scrollTop * this.scale, first = Math.floor(top / List.LINE);
    const last = Math.min(first + Math.ceil(box.clientHeight / List.LINE), this.items.length - 1);
    lines.forEach((line, index) => (index < first || index > last) && lines.delete(index) && line.remove());
    for (let index = last; index >= first; index--) {
      if (!lines.has(index)) this.sheet.insertBefore(lines.set(index, this.line(this.items[index])).get(index), lines.get(index + 1) ?? null);
      lines.get(index).style.top = `${index * List.LINE - top + box.scrollTop}px`;
      lines.get(index).classList.toggle('chosen', this.isChosen(this.items[index]));
    }
  }

  line(item) {
    const line = element(this.recordOf(item) ? 'div.line' : 'div.line.around', this.cells(item).map((cell) => element('span', cell)));
    line.onclick = () => this.recordOf(item) && selection.choose(this.recordOf(item));
    return line;
  }

  // Scrolls to the chosen item if it is out of sight.
  reveal() {
    const { box, scale } = this, top = box.clientHeight ? this.items.findIndex(this.isChosen) * List.LINE : -1, now = box.scrollTop * scale;
    const lowest = top + List.LINE - box.clientHeight, nearest = clamp(now, lowest, top);
    if (top >= 0 && nearest !== now) box.scrollTop = (Math.abs(nearest - now) > 2 * List.LINE ? (lowest + top) / 2 : nearest) / scale;
    this.draw();
  }

  step(event) {
    const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!direction) return;
    event.preventDefault();
    let index = this.items.findIndex(this.isChosen) + direction;
    while (this.items[index] && !this.recordOf(this.items[index])) index += direction;
    if (this.items[index]) selection.choose(this.recordOf(this.items[index]));
  }
}

// Left alone, a browser would copy each cell as a line of its own.
document.addEventListener('copy', (event) => {
  const chosen = getSelection(), range = chosen.rangeCount ? chosen.getRangeAt(0) : null;
  const lines = [...document.querySelectorAll('.list .line')].filter((line) => range?.intersectsNode(line));
  const textIn = (cell) => {
    const part = new Range();
    part.selectNodeContents(cell);
    if (cell.contains(range.startContainer)) part.setStart(range.startContainer, range.startOffset);
    if (cell.contains(range.endContainer)) part.setEnd(range.endContainer, range.endOffset);
    return part.toString();
  };
  if (!lines.length || range.collapsed) return;
  event.clipboardData.setData('text/plain', lines.map((line) => [...line.children].filter((cell) => range.intersectsNode(cell)).map(textIn).join('\t')).join('\n'));
  event.preventDefault();
});
