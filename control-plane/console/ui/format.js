// Values as people read them, and JSON that keeps every digit.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const PERCENT = new Intl.NumberFormat("en", { style: "percent" });

export const whole = WHOLE.format;
export const percent = PERCENT.format;

/** At most five characters or so: 0.4, 1,200, 12.5K. @param {number} value */
export function amount(value) {
  return value < 100 || value >= 10_000 ? COMPACT.format(value) : whole(value);
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** In the units of Postgres. @param {number} count */
export function bytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  return `${amount(count / 1024 ** power)} ${units[power]}`;
}

/** Local, as 14:03:07. @param {Date | number} time */
export function clock(time) {
  return new Date(time).toTimeString().slice(0, 8);
}

/** One of the API's times, to the minute. @param {string} time */
export function utc(time) {
  return `${time.slice(0, 16).replace("T", " ")} UTC`;
}

/** @param {number} millis */
export function ago(millis) {
  return `${Math.round(millis / 60_000)} min ago`;
}

/** `JSON.parse`, except that a number too long for a double is written back as it was. @param {string} text */
export function parseExactly(text) {
  /** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
  const keepDigits = (_, value, { source } = {}) =>
    typeof value === "number" && source && source !== String(value)
      ? Reflect.get(JSON, "rawJSON")(source)
      : value;
  return JSON.parse(text, keepDigits);
}
