const $ = (id) => document.getElementById(id);
const getRadioValue = (name) => document.querySelector(`input[name=${name}]:checked`)?.value;
const getAgent = () => AGENTS[getRadioValue("variant") ?? 0];
const getNetworkIndex = () => Number($("snapshot")?.value ?? getRadioValue("network") ?? 0);
const getNetwork = () => getAgent().networks[getNetworkIndex()];
const getPlayer = () => ({ you: "You", random: "Random" })[getRadioValue("player")] ?? getNetwork();
const isManual = () => getPlayer() === "You";

const { time_limit: TIME_LIMIT, gamma: GAMMA } = AGENTS[0], CEILING = GAMMA < 1 ? 1 / (1 - GAMMA) : TIME_LIMIT;
const SLOWDOWNS = { automatic: [1, 5], manual: [6, 12] }; // Without and with slow motion.
const RESTART_DELAY_MS = 1200, NUDGE_DISPLAY_MS = 900, MAX_FRAME_MS = 100;
const NUDGE_ANGULAR_VELOCITY = 0.6, SIDES = ["left", "right"];

// `q` and `randomAction` belong to `state`, so that the page always shows the next action.
const game = { state: [], q: [], randomAction: 0, steps: 0, paused: false, waiting: false, endedAt: null, nudge: null };
const input = { held: null, queue: [], idleAction: 0 };
const displayed = { network: null, player: null };
const scoresByPlayer = new Map();
let now = 0, pendingMs = 0;

// The game

const sampleAction = () => (Math.random() < 0.5 ? 0 : 1);
const getPressedAction = () => input.queue[0] ?? input.held;

function setState(state) {
  Object.assign(game, { state, q: computeQValues(getNetwork().policy, state), randomAction: sampleAction() });
}

function resetEpisode() {
  Object.assign(game, { steps: 0, endedAt: null, nudge: null, waiting: isManual() });
  input.queue = [];
  setState([0, 0, 0, 0].map(() => Math.random() * 0.1 - 0.05));
}

function getNextAction() {
  // CartPole has no no-op, so with nothing pressed the actions alternate and cancel.
  if (isManual()) return getPressedAction() ?? input.idleAction;
  return getPlayer() === "Random" ? game.randomAction : selectGreedyAction(game.q);
}

function step() {
  const action = getNextAction();
  if (isManual() && getPressedAction() === null) input.idleAction = 1 - input.idleAction;
  input.queue.shift();
  setState(computeNextState(game.state, action));
  game.steps += 1;
  if (isTerminal(game.state) || game.steps === TIME_LIMIT) {
    game.endedAt = now;
    scoresByPlayer.set(getPlayer(), [...(scoresByPlayer.get(getPlayer()) ?? []), game.steps]);
    drawScores();
  }
}

// Each frame calls this too, because a browser restores the controls after Back without an input event.
function syncWithControls() {
  if (displayed.network === getNetwork() && displayed.player === getPlayer()) return;
  Object.assign(displayed, { network: getNetwork(), player: getPlayer() });
  resetEpisode();
  drawNetwork();
  drawScores();
}

function onAnimationFrame(time) {
  syncWithControls();
  const stepMs = 1000 * STEP_SECONDS * SLOWDOWNS[isManual() ? "manual" : "automatic"][Number($("slow").checked)];
  pendingMs = game.paused || game.waiting ? 0 : pendingMs + Math.min(time - now, MAX_FRAME_MS); // A hidden tab skips time.
  now = time;
  for (; pendingMs >= stepMs; pendingMs -= stepMs) {
    if (game.endedAt === null) step();
  }
  if (game.endedAt !== null && !game.paused && now - game.endedAt > RESTART_DELAY_MS) resetEpisode();
  drawState();
  drawQValues();
  requestAnimationFrame(onAnimationFrame);
}

// Drawing

const isNudgeVisible = () => game.nudge !== null && now - game.nudge.time < NUDGE_DISPLAY_MS;

function setText(id, text) {
  if ($(id).textContent !== String(text)) $(id).textContent = text;
}

function getStatus() {
  if (game.endedAt !== null) {
    if (!isTerminal(game.state)) return `It lasted all ${TIME_LIMIT} steps.`;
    return Math.abs(game.state[0]) > MAX_POSITION ? "The cart ran off the track." : "The pole fell.";
  }
  if (isNudgeVisible()) return `The pole was nudged to the ${SIDES[game.nudge.side]}.`;
  if (game.waiting) return "Tap ← or → to start. Push the way that the pole leans, in short taps.";
  if (game.paused) return "Paused. The arrow is the next push, and Step makes it.";
  if (isManual()) return "The game is slowed down for you. Push the way that the pole leans.";
  if (getPlayer() === "Random") return "Each push is chosen at random.";
  return `Playing: ${getAgent().variant} at step ${formatNumber(getNetwork().step)}, which averages ${getNetwork().score.toFixed(1)}.`;
}

function drawState() {
  const [x, , angle, angularVelocity] = game.state, action = getNextAction();
  const isArrowVisible = game.endedAt === null && !(isManual() && getPressedAction() === null);
  $("cart").setAttribute("transform", `translate(${x * 100} 0)`);
  $("pole").setAttribute("transform", `rotate(${(angle * 180) / Math.PI})`);
  $("action-arrow").setAttribute("transform", isArrowVisible ? `scale(${action ? 1 : -1} 1)` : "scale(0)");
  $("action-arrow").style.fill = `var(--${SIDES[action]})`;
  $("nudge-arrow").setAttribute("transform", isNudgeVisible() ? `scale(${game.nudge.side ? 1 : -1} 1)` : "scale(0)");
  $("marker").setAttribute("cx", 148 + (MAP_SIZE / 2) * clamp(angle / MAX_ANGLE, -1, 1));
  $("marker").setAttribute("cy", 106 - (MAP_SIZE / 2) * clamp(angularVelocity / MAP_MAX_ANGULAR_VELOCITY, -1, 1));
  setText("score", game.steps);
  setText("status", getStatus());
  setText("pause", game.paused ? "Play" : "Pause");
  game.state.forEach((value, i) => setText(`input${i}`, (value < 0 ? "−" : "+") + Math.abs(value).toFixed(3)));
}

function drawQValues() {
  const { q } = game, greedyAction = selectGreedyAction(q), gap = Math.abs(q[1] - q[0]);
  q.forEach((value, action) => {
    setText(`q${action}`, Math.abs(value) < 1e4 ? value.toFixed(2) : formatCompact(value));
    $(`bar${action}`).style.width = `${clamp((75 * value) / CEILING, 0, 100)}%`;
    $(`row${action}`).classList.toggle("greedy", action === greedyAction);
  });
  // The gauge spans gaps from 1e-5 to 0.1 times the ceiling.
  const width = 50 * clamp((Math.log10(gap / CEILING) + 5) / 4, 0.1, 1), background = `var(--${SIDES[greedyAction]})`;
  Object.assign($("gap-bar").style, { width: `${width}%`, left: `${greedyAction ? 50 : 50 - width}%`, background });
  setText("gap", gap < 10 ? gap.toPrecision(2) : formatCompact(gap));
  const ratio = Math.max(...q) / CEILING;
  setText("choice", `${greedyAction ? "Right" : "Left"} wins.${ratio >= 1.1 ? ` ${formatCompact(ratio)} times the ceiling!` : ""}`);
}

// There is a row for each stored network, or for each variant at the selected snapshot.
function drawScores() {
  const networkRows = AGENTS.flatMap(({ variant, networks }) =>
    ($("snapshot") ? [networks[getNetworkIndex()]] : networks).map((network) => [network, `${variant}, ${network.name.toLowerCase()}`]));
  $("scores").replaceChildren();
  for (const [player, name] of [["You", "You"], ["Random", "Random"], ...networkRows]) {
    const row = $("scores").insertRow(), scores = scoresByPlayer.get(player) ?? [];
    row.classList.toggle("playing", player === getPlayer());
    const bestScore = scores.length ? Math.max(...scores) : "–";
    for (const text of [name, bestScore, scores.slice(-3).reverse().join(", ")]) row.insertCell().textContent = text;
  }
}

function drawNetwork() {
  const agent = getAgent(), { name, step, score, policy } = getNetwork(), map = renderValueMap(policy);
  const isBestSnapshot = $("snapshot") && agent.networks.every((network) => network.score <= score);
  setText("about", `${name}${$("snapshot") ? "" : " network"} of the variant ${agent.variant}, after ${formatNumber(step)} steps. ` +
    `It averages ${score.toFixed(1)} over ${SCORE_EPISODE_COUNT} episodes.${isBestSnapshot ? " No snapshot of this run does better." : ""}`);
  $("map").innerHTML = map.svg;
  $("legend").innerHTML = map.legend;
  setText("lowest", formatCompact(map.low));
  setText("highest", formatCompact(map.high));
  if ($("returns")) $("returns").innerHTML = renderReturnsChart(agent, step);
  if ($("values")) $("values").innerHTML = renderValuesChart(agent, step, CEILING);
}

// The controls

function selectPlayer(value) {
  document.querySelector(`input[name=player][value=${value}]`).checked = true;
  syncWithControls();
}

// A press counts for at least one step, however short it is.
function pressAction(action) {
  if (!isManual()) game.paused = false;
  selectPlayer("you");
  input.held = action;
  if (game.endedAt !== null) return;
  input.queue = [...input.queue.slice(-2), action];
  game.waiting = false;
  if (game.paused) step();
}

function releaseAction(action) {
  if (input.held === action) input.held = null;
}

const ACTIONS_BY_KEY = { ArrowLeft: 0, ArrowRight: 1 }, BUTTON_KEYS = ["Enter", " "];
addEventListener("keydown", (event) => {
  // Left and Right push wherever the focus is, since Up and Down operate the radio buttons. The slider keeps them
  // unless the user is the player.
  const movesSlider = event.target.type === "range" && !isManual();
  if (!(event.key in ACTIONS_BY_KEY) || event.altKey || event.metaKey || movesSlider) return;
  event.preventDefault();
  if (!event.repeat) pressAction(ACTIONS_BY_KEY[event.key]);
});
addEventListener("keyup", (event) => releaseAction(ACTIONS_BY_KEY[event.key]));
addEventListener("blur", () => (input.held = null));

SIDES.map($).forEach((button, action) => {
  button.addEventListener("pointerdown", () => pressAction(action));
  button.addEventListener("contextmenu", (event) => event.preventDefault());
  button.addEventListener("keydown", (event) => {
    if (!BUTTON_KEYS.includes(event.key)) return;
    event.preventDefault();
    if (!event.repeat) pressAction(action);
  });
  button.addEventListener("keyup", (event) => BUTTON_KEYS.includes(event.key) && (event.preventDefault(), releaseAction(action)));
  // A screen reader sends a click without pointer events.
  button.addEventListener("click", (event) => !event.detail && !event.pointerType && (pressAction(action), releaseAction(action)));
  for (const name of ["pointerup", "pointerleave", "pointercancel"]) button.addEventListener(name, () => releaseAction(action));
});

$("pause").addEventListener("click", () => (game.paused = !game.paused));
$("step").addEventListener("click", () => {
  Object.assign(game, { paused: true, waiting: false });
  game.endedAt === null ? step() : resetEpisode();
});
$("restart").addEventListener("click", resetEpisode);
$("nudge").addEventListener("click", () => {
  if (game.endedAt !== null) return;
  game.nudge = { side: sampleAction(), time: now };
  setState(game.state.with(3, game.state[3] + (game.nudge.side ? 1 : -1) * NUDGE_ANGULAR_VELOCITY));
});
$("players").addEventListener("input", syncWithControls);
$("training").addEventListener("input", () => selectPlayer("network"));

syncWithControls();
requestAnimationFrame(onAnimationFrame);
