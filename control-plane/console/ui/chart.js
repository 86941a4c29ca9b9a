// Values over time.

import { h, svg, update } from "./dom.js";
import { ago, clock } from "./format.js";

/**
 * @typedef {{ at: number, value: number }} Point
 * @typedef {{ points: Point[], from: number, to: number, gap: number }} Series The line breaks
 *   where two points are further apart than `gap`
 */

/** Both sides of the drawing, which is stretched to its place. */
const SIZE = 1000;

/** A small line beside the figure that it ends in. @param {Series} series @param {number} top */
export function sparkline(series, top) {
  return plot(series, top, "sparkline");
}

/** A line with axes, which tells the value under the pointer. */
export class Chart {
  #format;
  #least;
  #figure = h("strong");
  #time = h("span", { class: "muted" });
  #drawing = h("div", { class: "drawing" });
  /** @type {Series | undefined} */
  #series;
  /** From 0 at the left to 1 at the right. @type {number | undefined} */
  #pointer;

  /**
   * @param {string} title
   * @param {(value: number) => string} format
   * @param {number} least The top of the axis while values are small
   */
  constructor(title, format, least) {
    this.#format = format;
    this.#least = least;
    const head = h("figcaption", {}, h("h2", {}, title), this.#time, this.#figure);
    this.element = h("figure", { class: "card chart" }, head, this.#drawing);
    this.#drawing.onpointermove = ({ clientX }) => {
      const box = this.#drawing.querySelector("svg")?.getBoundingClientRect();
      this.#point(box && (clientX - box.left) / box.width);
    };
    this.#drawing.onpointerleave = () => this.#point(undefined);
  }

  /** @param {Series} series */
  show(series) {
    this.#series = series;
    this.#point(this.#pointer);
  }

  /** @param {number | undefined} pointer */
  #point(pointer) {
    this.#pointer = pointer;
    const series = this.#series;
    if (!series) return;
    const { points, from, to } = series;
    const picked =
      pointer === undefined ? undefined : nearest(points, from + pointer * (to - from));
    const top = roundUp(Math.max(this.#least, ...points.map(({ value }) => value)));
    const drawing = plot(series, top, "plot");
    if (picked)
      drawing.append(svg("path", { class: "cursor", d: `M${xOf(picked, series)} 0V${SIZE}` }));

    const told = picked ?? points.findLast(({ at }) => at === to);
    update(this.#figure, told ? this.#format(told.value) : "–");
    update(this.#time, picked && clock(picked.at));
    /** @type {(side: string, labels: string[]) => Element} */
    const axis = (side, labels) =>
      h(
        "div",
        { class: `axis ${side}`, "aria-hidden": "true" },
        labels.map((text) => h("span", {}, text)),
      );
    update(
      this.#drawing,
      axis("values", [top, top / 2, 0].map(this.#format)),
      drawing,
      axis("times", [ago(to - from), "now"]),
    );
  }
}

/** @param {Series} series @param {number} top @param {string} kind */
function plot(series, top, kind) {
  /** @type {Point[][]} */
  const runs = [];
  series.points.forEach((point, index) => {
    if (index === 0 || point.at - series.points[index - 1].at > series.gap) runs.push([]);
    runs[runs.length - 1].push(point);
  });
  /** @param {Point[]} run */
  const line = (run) =>
    `M${run.map((point) => `${xOf(point, series)} ${Math.round(SIZE * (1 - point.value / top))}`).join("L")}`;
  /** @param {Point[]} run */
  const area = (run) => `${line(run)}V${SIZE}H${xOf(run[0], series)}Z`;
  return svg(
    "svg",
    {
      class: kind,
      viewBox: `0 0 ${SIZE} ${SIZE}`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
    },
    svg("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") }),
    svg("path", { class: "area", d: runs.map(area).join("") }),
    svg("path", { class: "line", d: runs.map(line).join("") }),
  );
}

/** @param {Point} point @param {Series} series */
function xOf({ at }, { from, to }) {
  return Math.round((SIZE * (at - from)) / (to - from));
}

/** @param {Point[]} points @param {number} at */
function nearest(points, at) {
  return points.toSorted((one, other) => Math.abs(one.at - at) - Math.abs(other.at - at)).at(0);
}

/** To a number whose half is round too. @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
