// The charts that change only when another network is selected. Each `render` function returns SVG.
const MAP_SIZE = 200, MAP_CELL_COUNT = 25, MAP_MAX_ANGULAR_VELOCITY = 2, MOVING_MEAN_WINDOW = 10;
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

const formatNumber = (number, digits = 0) =>
  number.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const formatCompact = (number) =>
  Math.abs(number) >= 1e6 ? number.toExponential(1) : formatNumber(number, Math.abs(number) < 100 ? 1 : 0);

function interpolateColor(fraction) {
  const position = fraction * (VIRIDIS.length - 1), index = Math.min(Math.floor(position), VIRIDIS.length - 2);
  return `rgb(${VIRIDIS[index].map((value, i) => Math.round(value + (position - index) * (VIRIDIS[index + 1][i] - value)))})`;
}

function renderValueMap(policy) {
  const size = MAP_SIZE / MAP_CELL_COUNT, toCoordinate = (i) => ((i + 0.5) / MAP_CELL_COUNT) * 2 - 1, cells = [];
  for (let row = 0; row < MAP_CELL_COUNT; row++) {
    for (let column = 0; column < MAP_CELL_COUNT; column++) {
      const q = computeQValues(policy, [0, 0, MAX_ANGLE * toCoordinate(column), -MAP_MAX_ANGULAR_VELOCITY * toCoordinate(row)]);
      cells.push({ row, column, value: Math.max(...q), action: selectGreedyAction(q) });
    }
  }
  const values = cells.map((cell) => cell.value), low = Math.min(...values), high = Math.max(...values);
  const normalize = (value) => (value - low) / (high - low || 1);
  const squares = cells.map(({ row, column, value }) =>
    `<rect x="${column * size}" y="${row * size}" width="${size}" height="${size}" fill="${interpolateColor(normalize(value))}"/>`);
  const arrows = cells.filter(({ row, column }) => row % 3 === 0 && column % 3 === 0).map(({ row, column, value, action }) =>
    `<path d="M-2 -3L2 0L-2 3" fill="none" stroke="${normalize(value) > 0.55 ? "#1b1f23" : "#fff"}" stroke-width="1.3"
      shape-rendering="auto" transform="translate(${(column + 0.5) * size} ${(row + 0.5) * size}) scale(${action ? 1 : -1} 1)"/>`);
  const legend = Array.from({ length: 41 }, (_, i) => `<rect y="${i * 4}" width="12" height="4" fill="${interpolateColor(1 - i / 40)}"/>`);
  return { svg: [...squares, ...arrows].join(""), legend: legend.join(""), low, high };
}

// Return axes with a cursor at `cursorStep`, and the scales from a step and a height (0 to 1) to pixels.
function makeAxes(agent, title, ticks, cursorStep) {
  const lastStep = Math.max(agent.curve.at(-1)[0], ...agent.networks.map((network) => network.step));
  const toX = (step) => 48 + (262 * step) / lastStep, toY = (height) => 108 - 84 * height;
  const gridLines = ticks.map(([height, text]) =>
    `<path d="M48 ${toY(height)}H310" stroke="#dde1e5"/><text x="43" y="${toY(height) + 4}" text-anchor="end">${text}</text>`);
  const svg = `<text y="13" style="fill: #1b1f23">${title}</text>${gridLines.join("")}<text x="48" y="124">0</text>
    <text x="310" y="124" text-anchor="end">${formatNumber(lastStep)} steps</text>
    <path class="cursor" d="M${toX(cursorStep)} 19V112" stroke="#d7191c" stroke-width="2"/>`;
  const renderLine = (points, style) =>
    `<polyline points="${points.map(([step, height]) => [toX(step), toY(height)]).join(" ")}" fill="none" ${style}/>`;
  return { svg, toX, toY, renderLine };
}

function renderReturnsChart(agent, cursorStep) {
  const { curve, time_limit: limit } = agent, ticks = [[0, 0], [0.5, limit / 2], [1, limit]];
  const { svg, toX, toY, renderLine } = makeAxes(agent, "Training score, and its moving mean", ticks, cursorStep);
  const toHeight = (score) => clamp(score / limit, 0, 1);
  const means = curve.map(([step], i) => {
    const scores = curve.slice(Math.max(0, i + 1 - MOVING_MEAN_WINDOW), i + 1).map(([, score]) => score);
    return [step, toHeight(sum(scores) / scores.length)];
  });
  const dots = curve.map(([step, score]) => `<circle cx="${toX(step)}" cy="${toY(toHeight(score))}" r="1" fill="#8a929b"/>`);
  return svg + dots.join("") + renderLine(means, 'stroke="#0072B2" stroke-width="1.6"');
}

// All variants share one logarithmic scale, on which diverging values still fit.
function renderValuesChart(agent, cursorStep, ceiling) {
  const maxValue = Math.max(ceiling, ...AGENTS.flatMap(({ networks }) => networks.map(({ value }) => value)));
  const maxPower = Math.ceil(Math.log10(maxValue * 1.01)), toHeight = (value) => Math.log10(Math.max(value, 1)) / maxPower;
  const ticks = Array.from({ length: maxPower + 1 }, (_, power) => [power / maxPower, power < 5 ? formatNumber(10 ** power) : `1e${power}`])
    .filter((_, power) => maxPower < 7 || power % 2 === 0);
  const { svg, toY, renderLine } = makeAxes(agent, "Predicted value of the upright pole", ticks, cursorStep);
  return `${svg}<path d="M48 ${toY(toHeight(ceiling))}H310" stroke="#1b1f23" stroke-dasharray="4 3"/>
    <text x="52" y="${toY(toHeight(ceiling)) - 4}">ceiling</text>
    ${renderLine(agent.networks.map(({ step, value }) => [step, toHeight(value)]), 'stroke="#D55E00" stroke-width="2"')}`;
}
