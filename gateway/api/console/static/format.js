// Writes figures with their units.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];

export const count = (value) => whole.format(value);

export const percent = (share) => `${count(100 * share)}%`;

export function duration(ms) {
  return ms < 1000 ? `${ms < 10 ? Number(ms.toFixed(1)) : count(ms)} ms` : `${short.format(ms / 1000)} s`;
}

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), BYTE_UNITS.length - 1);
  return `${short.format(value / 1000 ** power)} ${BYTE_UNITS[power]}`;
}
