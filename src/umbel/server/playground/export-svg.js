// A tree as a picture that needs no style sheet. Its layout is the same on any screen.

import { element, svgElement } from "./dom.js";
import { curve, stemWidth } from "./stems.js";
import { characters, escaped, percent, sign } from "./text.js";

// In pixels.
const [SIZE, NOTE_SIZE, LINE, MARGIN] = [15, 12, 26, 20];
const [BETWEEN_RUNS, BETWEEN_FORKS, PADDING] = [44, 10, 10];
const [WIDEST_RUN, WIDEST_PROMPT] = [560, 240];
const FONT = "system-ui, sans-serif";
const COLOURS = "paper panel ink faint line accent stem likely middling unlikely".split(" ");
// XML cannot hold these, or would not show them.
const withSigns = (text) => text.replace(/[\0-\x1f\x7f\ufffe\uffff]/g, sign);

export function asSvg(tree, showDropped) {
  tree.review();
  const picture = new Picture(tree, showDropped);
  return `${new XMLSerializer().serializeToString(picture.draw())}\n`;
}

class Picture {
  #tree;
  #showDropped;
  #colours = pageColours();
  #ruler = document.createElement("canvas").getContext("2d");
  #stems = svgElement("g", { fill: "none", "stroke-linecap": "round" });
  #runs = svgElement("g");

  constructor(tree, showDropped) {
    this.#tree = tree;
    this.#showDropped = showDropped;
  }

  draw() {
    const root = this.#measured(this.#tree.root);
    this.#place(root, MARGIN, MARGIN);
    const [width, height] = [root.fullWidth, root.fullHeight].map((n) => Math.ceil(n) + 2 * MARGIN);
    return svgElement(
      "svg",
      { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": FONT, "font-size": SIZE },
      svgElement("title", {}, withSigns(this.#tree.setting.prompt)),
      svgElement("rect", { width, height, fill: css(this.#colours.paper) }),
      this.#stems,
      this.#runs,
    );
  }

  /** The run that starts at `first`, in lines of cells, with all that forks from it. */
  #measured(first) {
    const run = first.run(this.#showDropped);
    const cells = first.parent ? tokenCells(run.nodes) : promptCells(this.#tree.excerpt);
    let [x, line, width, lines] = [0, 0, 0, 1];
    for (const cell of cells) {
      this.#ruler.font = `${cell.isNote ? NOTE_SIZE : SIZE}px ${FONT}`;
      cell.width = this.#ruler.measureText(withSigns(cell.text)).width;
      const isFull = x + cell.width > (first.parent ? WIDEST_RUN : WIDEST_PROMPT);
      // Between words, unless the text has none.
      if (x && isFull && (/^\s/.test(cell.text) || x > 1.2 * WIDEST_RUN || !first.parent))
        [x, line] = [0, line + 1];
      Object.assign(cell, { x: x + (cell.isNote ? PADDING : 0), line });
      x = cell.x + cell.width + (cell.node ? 3 : 0);
      [width, lines] = [Math.max(width, x), line + 1];
      if (cell.text.endsWith("\n")) [x, line] = [0, line + 1];
    }
    const padding = first.parent ? 0 : PADDING;
    const box = { width: width + 2 * padding, height: lines * LINE + padding };
    const forks = run.forks.map((fork) => this.#measured(fork));
    const forksHeight = forks.reduce(
      (sum, f) => sum + f.fullHeight + BETWEEN_FORKS,
      -BETWEEN_FORKS,
    );
    return {
      ...{ first, cells, padding, forks, forksHeight, ...box },
      leaves: forks.reduce((sum, fork) => sum + (fork.first.dropped ? 0 : fork.leaves), 0) || 1,
      fullWidth: box.width + Math.max(0, ...forks.map((fork) => BETWEEN_RUNS + fork.fullWidth)),
      fullHeight: Math.max(box.height, forksHeight),
    };
  }

  /** Returns the run's own box. */
  #place(run, left, top) {
    const colours = this.#colours;
    const box = new DOMRect(left, top + (run.fullHeight - run.height) / 2, run.width, run.height);
    if (run.padding) this.#runs.append(rect(box, 10, css(colours.panel), css(colours.accent)));
    for (const cell of run.cells)
      this.#drawCell(
        cell,
        box.x + run.padding + cell.x,
        box.y + run.padding / 2 + cell.line * LINE,
      );
    let y = top + (run.fullHeight - run.forksHeight) / 2;
    for (const fork of run.forks) {
      const d = curve(box, this.#place(fork, box.right + BETWEEN_RUNS, y));
      const { dropped, bestRank } = fork.first;
      const stroke = css(dropped ? colours.line : bestRank === 1 ? colours.accent : colours.stem);
      this.#stems.append(svgElement("path", { d, stroke, "stroke-width": stemWidth(fork.leaves) }));
      y += fork.fullHeight + BETWEEN_FORKS;
    }
    return box;
  }

  #drawCell({ text, width, node, isNote, isBest }, x, y) {
    const { ink, faint, accent, likely, middling, unlikely } = this.#colours;
    const group = svgElement("g");
    if (node) group.append(svgElement("title", {}, percent(node.token.logprob)));
    if (node && !node.dropped) {
      const milder = mix(likely, middling, Math.min(2 * node.surprise, 1));
      const tint = mix(milder, unlikely, Math.max(2 * node.surprise - 1, 0));
      group.append(rect(new DOMRect(x - 1, y + 1.5, width + 2, LINE - 3), 4, css(tint)));
    }
    const fill = css(isBest ? accent : isNote || node?.dropped ? faint : ink);
    // The reader's font may differ, so each text is held to its place.
    const held = { textLength: round(width), lengthAdjust: "spacingAndGlyphs" };
    const look = isNote ? { "font-size": NOTE_SIZE, "font-weight": isBest ? 700 : 400 } : {};
    const attributes = { x: round(x), y: round(y + 18), fill, ...held, ...look };
    const label = group.appendChild(svgElement("text", attributes, withSigns(text)));
    label.setAttributeNS("http://www.w3.org/XML/1998/namespace", "xml:space", "preserve");
    this.#runs.append(group);
  }
}

function tokenCells(nodes) {
  const last = nodes.at(-1);
  const cells = nodes.flatMap((node) => {
    const own = node.token.special ? characters(node.token.bytes).text : node.text;
    const text = own + (node === last ? escaped(node.unfinished) : "");
    return text ? text.split(/(?<=\n)/).map((line) => ({ text: line, node })) : [];
  });
  return last.note ? [...cells, { text: last.note, isNote: true, isBest: last.rank === 1 }] : cells;
}

function promptCells({ text, isCut }) {
  const whole = (isCut ? "…" : "") + text || "(no prompt)";
  return whole.match(/[^ \n]{1,16} *\n?| +\n?|\n/gu).map((word) => ({ text: word }));
}

/** As [red, green, blue], in the theme that the page has now. */
function pageColours() {
  const probe = document.body.appendChild(element("i"));
  const colours = COLOURS.map((name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color.match(/\d+/g).slice(0, 3).map(Number)];
  });
  probe.remove();
  return Object.fromEntries(colours);
}

function rect({ x, y, width, height }, rx, fill, stroke = "none") {
  const place = { x: round(x), y: round(y), width: round(width), height };
  return svgElement("rect", { ...place, rx, fill, stroke });
}

const mix = (from, to, share) => from.map((value, i) => value + (to[i] - value) * share);
const css = (colour) => `rgb(${colour.map(Math.round)})`;
const round = (number) => Math.round(number * 10) / 10;
