// Appended to an exported page, it works the page as a user would, and leaves what it saw as JSON in an output element.
(async () => {
  const seen = { errors: [], counts: [], foreign: 0 };
  const one = (selector) => document.querySelector(selector);
  // Headless Chromium paints no frames, so the timeline is drawn by hand.
  const settle = () => new Promise((done) => setTimeout(done, 500)).then(() => timeline.draw());
  const type = (text) => {
    Object.assign(one('#filter'), { value: text }).dispatchEvent(new Event('input'));
    return settle();
  };
  const open = (name) => {
    one(`[aria-controls=${name}]`).click();
    const view = one(`#${name}`), picture = view.querySelector('.stage > div')?.shadowRoot;
    seen[name] = view.textContent + (picture?.textContent ?? '');
    seen.foreign += [document, picture].flatMap((root) => [...(root?.querySelectorAll('img, [onerror]') ?? [])]).length;
  };
  addEventListener('error', (event) => seen.errors.push(event.message));
  try {
    await settle();
    seen.notices = one('#notices').textContent;
    seen.nodes = document.querySelectorAll('*').length;
    ['summary', 'graphs', 'flames', 'calls'].forEach(open);
    seen.call_lines = one('#calls .list > div').offsetHeight / 22;
    open('records');

    const pen = one('canvas').getContext('2d'), { fillRect, fillText } = pen, box = one('canvas').getBoundingClientRect();
    const labels = [];
    seen.rectangles = 0;
    pen.fillRect = (...where) => (seen.rectangles++, fillRect.apply(pen, where));
    pen.fillText = (text, x, y) => (labels.push([text, x]), fillText.call(pen, text, x, y));
    timeline.draw();
    delete pen.fillRect;
    seen.tracks = labels.filter(([, x]) => x < 20).map(([text]) => text);
    const pointer = (kind, x, more) => one('canvas').dispatchEvent(new WheelEvent(kind, { clientX: x, clientY: box.top + 36, ...more }));
    const [chosen, shown] = [one('#detail').textContent, timeline.to - timeline.from];
    pointer('wheel', 700, { deltaY: -300 });
    seen.zoomed_in = timeline.to - timeline.from < shown / 2;
    for (let x = 200; x < 1200 && one('#detail').textContent === chosen; x += 5) pointer('click', x);
    seen.chosen_in_timeline = one('#detail').textContent !== chosen;

    const list = one('#records .list');
    list.scrollTop = list.scrollHeight;
    list.dispatchEvent(new Event('scroll'));
    seen.last_seq = list.querySelector('.line:last-child span')?.textContent;
    for (const text of ['size < 0x100', 'onerror phase=before -sample']) {
      await type(text);
      seen.counts.push(one('#count').textContent);
    }
    list.querySelector('.line')?.click();
    seen.detail = one('#detail').textContent;
    open('records');
  } catch (error) {
    seen.errors.push(error.stack);
  }
  if (document.title === 'owned') seen.foreign++;
  const json = JSON.stringify(seen).replace(/[<>&\u00a0]/g, (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, '0')}`);
  document.body.replaceChildren(Object.assign(document.createElement('output'), { textContent: json }));
})();
