// Tabs, the theme, copying, and starting each loop's parts when it is first shown.

const root = document.documentElement;
const views = new Map();

function start(panel) {
  if (views.has(panel)) return;
  const data = JSON.parse(panel.querySelector("script").textContent);
  const step = data.step && new StepChart(panel.querySelector(".step-chart"), data.step);
  const run = data.run && new RunChart(panel.querySelector(".run-chart"), data.run);
  const listings = panel.querySelector(".listings");
  const source = listings && new ListingsView(listings);
  const memory = Object.entries(data.memory).map(([name, chart]) => {
    return new (name === "step" ? StepMemoryChart : RunMemoryChart)(panel.querySelector(`[data-memory=${name}]`), chart);
  });
  views.set(panel, [step, run, ...memory].filter(Boolean));
  for (const button of panel.querySelectorAll("[data-show]")) {
    if (source?.rowOf(button.dataset.show)) button.onclick = () => source.show(button.dataset.show, button.dataset.part);
    else if ("keep" in button.dataset) button.replaceWith(make("span", "", button.textContent));
    else button.hidden = true;
  }
  if (data.ranks) drawRanks(panel.querySelector(".ranks .card"), data.ranks);
  startTrees(panel, data.trees, source);
}

function startTrees(panel, trees, source) {
  const table = (element, tree) => new TreeTable(element, readTree(tree, trees.words), trees.step);
  if (trees.flame) new Icicle(panel.querySelector(".icicle"), readTree(trees.flame, trees.words), source);
  const switches = [...panel.querySelectorAll("[data-tree]")];
  for (const button of switches) {
    button.onclick = () => {
      for (const each of switches) each.setAttribute("aria-pressed", each === button);
      const element = make("div", "tree");
      table(element, trees[button.dataset.tree]);
      panel.querySelector(".modules .card").replaceChildren(element);
    };
  }
  switches[0]?.click();
  for (const fold of panel.querySelectorAll("[data-inside]")) {
    fold.ontoggle = () => {
      for (const [title, tree] of fold.children.length === 1 ? trees.lines[fold.dataset.inside] : []) {
        const element = fold.appendChild(make("div", "tree"));
        table(element, tree);
        element.querySelector(".titles span").append(make("b", "", title));
      }
    };
  }
}

// From the whole run's part of the page to a loop's tab, and to a finding in it.
function goTo({ loop, finding }) {
  document.getElementById(`tab-${loop}`)?.click();
  const target = document.getElementById(`finding-${finding}`);
  if (!target) return;
  target.open = true;
  target.querySelector("summary").focus();
}

function setTheme(dark) {
  root.dataset.theme = dark ? "dark" : "light";
  document.getElementById("theme").textContent = dark ? "Light theme" : "Dark theme";
  for (const chart of [...views.values()].flat()) chart.restyle();
}

// A notebook has a theme of its own, which shows in the colour of its text.
function notebookIsDark() {
  if (!window.frameElement) return null;
  const [red, green, blue] = parent.getComputedStyle(window.frameElement).color.match(/[\d.]+/g) ?? [];
  return Number(red) + Number(green) + Number(blue) > 384; // lighter than mid-grey
}

function startTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  setTheme(notebookIsDark() ?? system.matches);
  system.onchange = () => setTheme(system.matches);
  document.getElementById("theme").onclick = () => setTheme(root.dataset.theme !== "dark");
}

function startTabs() {
  const tabs = [...document.querySelectorAll("[role=tab]")];
  const select = (chosen) => {
    for (const tab of tabs) {
      const panel = document.getElementById(tab.getAttribute("aria-controls"));
      tab.setAttribute("aria-selected", tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
      panel.hidden = tab !== chosen;
      if (tab === chosen) start(panel);
    }
    chosen.focus();
  };
  tabs.forEach((tab, index) => {
    tab.onclick = () => select(tab);
    tab.onkeydown = (event) => {
      const next = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      select(tabs.at(next));
    };
  });
}

async function copy(button) {
  const code = button.previousElementSibling;
  let copied = true;
  try {
    // Of a diff, the lines as they become.
    const parts = code.matches(".diff") ? [...code.querySelectorAll(":scope > :not(del)")] : [code];
    await navigator.clipboard.writeText(parts.map((part) => part.textContent).join("").trimEnd());
  } catch {
    // A notebook's frame, or a page served without TLS, may have no clipboard API.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// In a notebook the frame grows with the page, so that there is one scroll bar and not two.
function fitFrame() {
  const frame = window.frameElement;
  if (!frame) return;
  const fit = () => document.body.offsetHeight && (frame.style.height = `${document.body.offsetHeight + 4}px`);
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(document.body);
}

startTheme();
startTabs();
fitFrame();
for (const button of document.querySelectorAll(".copy")) button.onclick = () => copy(button);
for (const button of document.querySelectorAll("[data-loop]")) button.onclick = () => goTo(button.dataset);
for (const panel of document.querySelectorAll(".loop:not([hidden])")) start(panel);
