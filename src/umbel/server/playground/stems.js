// The lines from each run of tokens to those that fork from it.

import { svgElement } from "./dom.js";

const FIRST_LINE = 13; // pixels from the top of a run to the middle of its first line

/** A stem has the elements that it joins, the number of `leaves` that it bears, and a `kind`. */
export function drawStems(svg, stems, isOutline) {
  const origin = svg.getBoundingClientRect();
  const box = (run) => {
    const { x, y, width, height } = run.getBoundingClientRect();
    return new DOMRect(x - origin.x, y - origin.y, width, height);
  };
  const order = ["dropped", "", "best", "lit"];
  const paths = stems
    .toSorted((a, b) => order.indexOf(a.kind) - order.indexOf(b.kind))
    .map(({ from, to, leaves, kind }) =>
      svgElement("path", {
        d: (isOutline ? elbow : curve)(box(from), box(to)),
        "stroke-width": isOutline ? 1.5 : stemWidth(leaves),
        class: kind,
      }),
    );
  svg.replaceChildren(...paths);
}

export const stemWidth = (leaves) => Math.min(1.4 * Math.sqrt(leaves), 5);

export function curve(from, to) {
  const [x1, y1] = [from.right + 2, from.top + from.height / 2];
  const [x2, y2] = [to.left - 3, to.top + FIRST_LINE];
  const middle = (x1 + x2) / 2;
  return `M${x1} ${y1}C${middle + 4} ${y1} ${middle - 8} ${y2} ${x2} ${y2}`;
}

function elbow(from, to) {
  const [x, y] = [from.left + 8, to.top + FIRST_LINE];
  return `M${x} ${from.bottom + 1}V${y - 9}q0 9 9 9H${to.left - 3}`;
}
