"""The page's style, and the script that plays its film."""

STYLE = """
:root { color-scheme: dark; --ink: #e9e6df; --dim: #a0a4b8; --line: #2b2f47; --fire: #ffb347; }
* { box-sizing: border-box; }
body { margin: 0 auto; padding: 2.5rem 1.25rem 4rem; max-width: 64rem; background: #0b0c15;
  color: var(--ink); font: 16px/1.55 system-ui, sans-serif; font-variant-numeric: tabular-nums; }
h1 { margin: 0; font-size: 2.6rem; line-height: 1.2; letter-spacing: -0.02em; }
h2 { margin: 0; font-size: 1.5rem; }
h1 span, h2 span, a { color: var(--fire); }
p { max-width: 48rem; margin: 0.4rem 0 1.2rem; color: var(--dim); }
p b { color: var(--ink); }
section { margin-top: 3.5rem; }
figure { margin: 0; min-width: 0; }
img { display: block; width: 100%; border-radius: 8px; }
figcaption { margin-top: 0.4rem; color: var(--dim); font-size: 0.875rem; line-height: 1.35; }
figcaption b { display: block; color: var(--ink); font-size: 1rem; }
.row { display: grid; gap: 0.75rem; grid-template-columns: repeat(auto-fit, minmax(9rem, 1fr));
  margin-top: 0.9rem; }
.blocky { image-rendering: pixelated; }
dl { display: flex; flex-wrap: wrap; gap: 0.6rem 2.8rem; margin: 0 0 1.2rem; }
dt { font-size: 1.6rem; font-weight: 600; line-height: 1.25; }
dd { margin: 0; color: var(--dim); font-size: 0.875rem; }
#film { position: relative; cursor: ew-resize; user-select: none; touch-action: pan-y; --at: 50%; }
#film img { pointer-events: none; }
#small { position: absolute; inset: 0; height: 100%;
  clip-path: inset(0 calc(100% - var(--at)) 0 0); }
#film i, #film span { pointer-events: none; }
#film i { position: absolute; inset: 0 auto 0 var(--at); border-left: 1px solid #fffa; }
#film span { position: absolute; top: 0.7rem; padding: 0.1rem 0.6rem; border-radius: 6px;
  background: #0b0c15cc; font-size: 0.875rem; }
#controls { display: flex; gap: 0.8rem; margin: 0.7rem 0 1.6rem; }
#controls input { flex: 1; accent-color: var(--fire); }
button { width: 5rem; padding: 0.25rem; border: 1px solid var(--line); border-radius: 6px;
  background: #181b2e; color: inherit; font: inherit; cursor: pointer; }
.table { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; white-space: nowrap; }
th, td { padding: 0.35rem 1.5rem 0.35rem 0; border-bottom: 1px solid var(--line);
  text-align: right; }
th { color: var(--dim); font-weight: 400; }
tr > :nth-child(-n + 2) { text-align: left; }
td:has(.bar) { width: 35%; min-width: 5rem; padding-right: 0; }
.bar { height: 0.55rem; min-width: 2px; border-radius: 2px; background: var(--fire); }
"""

# It follows a definition of `frames`, which has a pair of addresses for each.
SCRIPT = """
const [film, small, large, play, seek] =
  ["film", "small", "large", "play", "seek"].map(id => document.getElementById(id));
const show = () => { [small.src, large.src] = frames[seek.value]; };
const advance = () => { seek.value = (seek.valueAsNumber + 1) % frames.length; show(); };
let timer = 0;
function run(playing) {
  clearInterval(timer);
  timer = playing ? setInterval(advance, 1000 / 20) : 0;
  play.textContent = playing ? "Pause" : "Play";
}
play.onclick = () => run(!timer);
seek.oninput = () => { run(false); show(); };
film.onpointermove = film.onpointerdown = event =>
  film.style.setProperty("--at", `${100 * event.offsetX / film.clientWidth}%`);
run(!matchMedia("(prefers-reduced-motion: reduce)").matches);
"""
