// Memory through a step, as stacked parts, and through the run, with a lane for each measure.

function bytes(count, digits = 3) {
  const power = clamp(Math.floor(Math.log10(Number(count.toPrecision(digits)) || 1) / 3), 0, 4);
  return `${Number((count / 1000 ** power).toPrecision(digits))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Its things are the indexes of `data.x`.
class MemoryChart extends Chart {
  constructor(figure, data, narrowest, height) {
    super(figure, { end: data.x.at(-1), narrowest, gutter: 72, height });
    this.data = data;
    this.bottom = height - 22;
  }

  pick(x) {
    if (x < this.gutter) return null;
    const [values, value] = [this.data.x, this.valueAt(x)];
    const at = Math.max(lastAtMost(values, value), 0);
    return values[at + 1] - value < value - values[at] ? at + 1 : at;
  }

  // Up and down go ten at a time.
  move(across, down) {
    if (this.picked === null) return this.data.peak ?? this.pick(this.gutter);
    return clamp(this.picked + across - 10 * down, 0, this.data.x.length - 1);
  }

  path(values, yOf) {
    const path = new Path2D();
    values.forEach((value, at) => path.lineTo(this.xOf(this.data.x[at]), yOf(value)));
    return path;
  }

  drawLevels(levels, yOf) {
    for (const level of levels) {
      this.box(this.colour("rule"), this.gutter, Math.round(yOf(level)), this.right - this.gutter, 1);
      this.write(bytes(level, 5), this.gutter - 8, yOf(level), "right");
    }
  }

  drawPointer() {
    if (this.picked === null) return;
    this.inPlot(() => this.box(this.colour("ink"), this.xOf(this.data.x[this.picked]) - 0.5, 0, 1, this.bottom));
  }
}

class StepMemoryChart extends MemoryChart {
  constructor(figure, data) {
    super(figure, data, 0.05, 230);
    let sums = data.x.map(() => 0);
    this.tops = data.layers.map(({ values }) => (sums = sums.map((sum, at) => sum + values[at])));
    this.totals = sums;
  }

  draw() {
    const { x, layers, peak } = this.data;
    const yOf = (size) => this.bottom - (size / this.totals[peak]) * (this.bottom - 24);
    this.drawLevels(ticks(0, this.totals[peak], 5, 1), yOf);
    this.inPlot(() => {
      for (let layer = layers.length - 1; layer >= 0; layer--) {
        const area = this.path(this.tops[layer], yOf);
        area.lineTo(this.xOf(x.at(-1)), this.bottom);
        area.lineTo(this.xOf(x[0]), this.bottom);
        this.pen.fillStyle = this.paint(layers[layer].style);
        this.pen.fill(area);
      }
      this.drawPhases();
    });
    if (x[peak] >= this.from && x[peak] <= this.to) {
      const at = this.xOf(x[peak]);
      this.write(`this step's peak: ${bytes(this.totals[peak])}`, clamp(at, this.gutter + 80, this.right - 80), 7, "center", "ink");
      this.pen.fill(new Path2D(`M${at} 23l4 -7h-8z`));
    }
    this.drawPointer();
  }

  drawPhases() {
    const { x, phases } = this.data;
    const starts = [...phases.keys()].filter((at) => phases[at] !== phases[at - 1]);
    starts.forEach((at, n) => {
      if (phases[at] === "elsewhere") return;
      const [left, right] = [x[at], x[starts[n + 1]] ?? this.end].map((edge) => clamp(this.xOf(edge), this.gutter, this.right));
      this.box(this.colour("left-out"), left, this.bottom + 3, Math.max(right - left - 2, 0), 19);
      if (this.pen.measureText(phases[at]).width < right - left - 4) this.write(phases[at], (left + right) / 2, this.bottom + 13, "center", "ink");
    });
  }

  describe(at) {
    const { x, layers, phases, places, peak } = this.data;
    const head = [bytes(this.totals[at]), at === peak && "the peak", phases[at] !== "elsewhere" && phases[at]];
    const parts = layers.filter(({ values }) => values[at]).map(({ name, values }) => `${name} ${bytes(values[at])}`);
    return { lines: [head.filter(Boolean).join(", "), places[at], parts.reverse().join(", ")], at: x[at] };
  }
}

const MEMORY_LANE = 84;

class RunMemoryChart extends MemoryChart {
  constructor(figure, data) {
    super(figure, data, 5, data.lines.length * MEMORY_LANE + 22);
  }

  draw() {
    const { x, unit, lines, quiet } = this.data;
    const label = (step) => (step ? step.toLocaleString("en") : `${unit} 0`);
    this.drawAxis(ticks(this.from, this.to, this.width / 110, 1), label, this.bottom);
    lines.forEach(({ name, values, host }, lane) => {
      const [least, most, bottom] = [Math.min(...values), Math.max(...values), (lane + 1) * MEMORY_LANE - 8];
      // A lane spans at least a fiftieth of its figures, and 20 MB on the host, so that scatter does not look like growth.
      const span = Math.max(most - least, most / 50, host ? 20e6 : 0);
      const low = Math.max((least + most - span) / 2, 0);
      const yOf = (size) => bottom - ((size - low) / span) * (MEMORY_LANE - 32);
      this.inPlot(() => {
        for (const at of host ? x.keys() : []) {
          const [left, right] = [this.xOf(x[at - 1]), this.xOf(x[at])];
          if (!quiet[at]) this.box(this.colour("left-out"), left, yOf(low + span), right - left + 0.5, MEMORY_LANE - 32);
        }
      });
      this.drawLevels(ticks(low, low + span, 3.5, 1), yOf);
      this.inPlot(() => this.stroke(this.path(values, yOf), "compute", 2));
      this.write(name, this.gutter + 6, lane * MEMORY_LANE + 12, "left", "ink");
    });
    this.drawPointer();
  }

  describe(at) {
    const { x, unit, lines, quiet } = this.data;
    const figures = lines.map(({ name, values }) => `${name}: ${bytes(values[at], 4)}`);
    const own = !quiet[at] && "The host's figures may have moved by truestep's own memory";
    return { lines: [`After ${unit} ${x[at].toLocaleString("en")}`, ...figures, own], at: x[at] };
  }
}
