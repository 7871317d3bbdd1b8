// What the charts share: a canvas with one axis that zooms and pans, a tip, and the theme's paints.

function duration(ms) {
  const short = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 4 });
  if (ms >= 999.5) return `${short(ms / 1000)} s`;
  return ms >= 0.1 || ms <= 0 ? `${short(ms)} ms` : `${short(ms * 1000)} µs`;
}

function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

// Strings among the children become text, never markup.
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

// Round values from `low` to `high`, about `count` of them.
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least, 1e-9);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const values = [];
  for (let n = Math.ceil(low / gap); n * gap <= high; n++) values.push(n * gap + 0);
  return values;
}

// The index of the last of the sorted values that is at most `value`, or -1.
function lastAtMost(values, value) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

// Strokes in a 6 by 6 tile, as in page.css.
const RISING = "M-1 7L7 -1M-1 1L1 -1M5 7L7 5";
const FALLING = "M-1 -1L7 7M5 -1L7 1M-1 5L1 7";
const PATTERNS = {
  input: "M3 3a.5 .5 0 1 0 .01 0",
  host: FALLING,
  wait: RISING,
  transfer: "M3 0V6",
  communication: "M0 3H6",
  unknown: RISING + FALLING,
};

// A subclass gives `draw`, `pick` (the thing at a point), `describe` (its tip) and `move` (by arrow keys).
class Chart {
  constructor(section, { end, narrowest, gutter, height }) {
    Object.assign(this, { section, end, narrowest, gutter, height, from: 0, to: end, picked: null });
    this.canvas = section.querySelector("canvas");
    this.canvas.style.height = `${height}px`;
    this.tip = section.querySelector(".tip");
    this.pen = this.canvas.getContext("2d");
    this.paints = new Map();
    for (const button of section.querySelectorAll("[data-zoom]")) {
      button.onclick = () => this.zoom(Number(button.dataset.zoom) || Infinity);
    }
    this.listen();
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
  }

  listen() {
    const canvas = this.canvas;
    let grabbed = null;
    canvas.onpointerdown = (event) => {
      grabbed = this.valueAt(event.offsetX);
      canvas.setPointerCapture(event.pointerId);
      this.point(this.pick(event.offsetX, event.offsetY), event.offsetX);
    };
    canvas.onpointerup = canvas.onpointercancel = () => (grabbed = null);
    canvas.onpointermove = (event) => {
      if (grabbed !== null) this.pan(grabbed - this.valueAt(event.offsetX));
      else this.point(this.pick(event.offsetX, event.offsetY), event.offsetX);
    };
    canvas.onpointerleave = canvas.onblur = (event) => event.pointerType !== "touch" && this.point(null);
    canvas.ondblclick = (event) => this.zoom(0.25, this.valueAt(event.offsetX));
    // A plain wheel scrolls the page. A pinch arrives as a wheel with Ctrl held.
    const onWheel = (event) => {
      if (event.ctrlKey || event.metaKey) {
        this.zoom(Math.exp(clamp(event.deltaY, -40, 40) / 80), this.valueAt(event.offsetX));
      } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        this.pan(event.deltaX / this.scale);
      } else return;
      event.preventDefault();
    };
    canvas.addEventListener("wheel", onWheel, { passive: false });
    canvas.onkeydown = (event) => this.onKey(event);
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const factor = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity }[event.key];
    const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    let picked = this.picked;
    if (arrow) picked = this.move(...arrow);
    else if (event.key === "Escape") picked = null;
    else if (!factor) return;
    event.preventDefault();
    const at = picked === null ? undefined : this.describe(picked).at;
    if (factor) this.zoom(factor, at);
    if (at < this.from || at > this.to) this.pan(at - (this.from + this.to) / 2);
    this.point(picked);
  }

  get right() {
    return this.width - 8;
  }

  get scale() {
    return (this.right - this.gutter) / (this.to - this.from);
  }

  xOf(value) {
    return this.gutter + (value - this.from) * this.scale;
  }

  valueAt(x) {
    return this.from + (x - this.gutter) / this.scale;
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    const span = clamp((this.to - this.from) * factor, Math.min(this.narrowest, this.end), this.end);
    this.view(around - ((around - this.from) * span) / (this.to - this.from), span);
  }

  pan(distance) {
    this.view(this.from + distance, this.to - this.from);
  }

  view(from, span) {
    this.from = clamp(from, 0, this.end - span);
    this.to = this.from + span;
    this.point(null);
  }

  point(picked, x) {
    this.picked = picked;
    const about = picked === null ? { lines: [] } : this.describe(picked);
    this.tip.replaceChildren(...about.lines.filter(Boolean).map((line) => make("div", "", line)));
    this.tip.style.left = "0";
    if (picked !== null) {
      // The tip stays off the chart, so that it hides nothing: below it, or above where only that is in sight.
      const [width, height, box] = [this.tip.offsetWidth, this.tip.offsetHeight, this.canvas.getBoundingClientRect()];
      const above = box.bottom + height > innerHeight && box.top > innerHeight - box.bottom;
      this.tip.style.left = `${clamp((x ?? this.xOf(about.at)) - width / 2, 0, this.width - width)}px`;
      this.tip.style.top = `${above ? -height - 2 : this.height}px`;
    }
    this.redraw();
  }

  restyle() {
    this.paints.clear();
    this.redraw();
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (!this.canvas.clientWidth) return;
      this.width = this.canvas.clientWidth;
      this.canvas.width = Math.round(this.width * devicePixelRatio);
      this.canvas.height = Math.round(this.height * devicePixelRatio);
      this.pen.scale(devicePixelRatio, devicePixelRatio);
      this.pen.font = `11.5px ${this.colour("sans")}`;
      this.pen.textBaseline = "middle";
      this.draw();
      this.canvas.dataset.view = `${this.from} ${this.to}`;
    });
  }

  colour(name) {
    if (!this.paints.has(name)) {
      this.paints.set(name, getComputedStyle(this.canvas).getPropertyValue(`--${name}`));
    }
    return this.paints.get(name);
  }

  // The colour, with its pattern if it has one.
  paint(name) {
    if (!PATTERNS[name]) return this.colour(name);
    const key = `pattern ${name}`;
    if (!this.paints.has(key)) {
      const tile = Object.assign(document.createElement("canvas"), { width: 12, height: 12 });
      const pen = Object.assign(tile.getContext("2d"), { fillStyle: this.colour(name), lineWidth: 1.3 });
      pen.scale(2, 2);
      pen.fillRect(0, 0, 6, 6);
      pen.strokeStyle = this.colour("mark");
      pen.stroke(new Path2D(PATTERNS[name]));
      const pattern = this.pen.createPattern(tile, "repeat");
      pattern.setTransform(new DOMMatrix().scale(0.5));
      this.paints.set(key, pattern);
    }
    return this.paints.get(key);
  }

  box(paint, x, y, width, height) {
    this.pen.fillStyle = paint;
    this.pen.fillRect(x, y, width, height);
  }

  write(text, x, y, align = "left", colour = "soft") {
    Object.assign(this.pen, { textAlign: align, fillStyle: this.colour(colour) });
    this.pen.fillText(text, x, y);
  }

  stroke(path, colour, width = 1, dashes = []) {
    Object.assign(this.pen, { strokeStyle: this.colour(colour), lineWidth: width });
    this.pen.setLineDash(dashes);
    this.pen.stroke(path);
  }

  // Runs `draw` with everything left of the plot masked.
  inPlot(draw) {
    this.pen.save();
    this.pen.clip(new Path2D(`M${this.gutter} 0H${this.right}V${this.height}H${this.gutter}Z`));
    draw();
    this.pen.restore();
  }

  drawAxis(values, label, bottom) {
    for (const value of values) {
      const x = Math.round(this.xOf(value));
      this.box(this.colour("rule"), x, 0, 1, bottom + 4);
      this.write(label(value), x, bottom + 13, x > this.right - 24 ? "right" : "center");
    }
  }
}
