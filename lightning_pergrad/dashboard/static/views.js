// The views, in the order of their buttons. One with a `file` is offered for the runs whose folder has that file.
// Each is given `subject`, which its requests pass on, the `run`, and the `others` that it is compared with.

import { Explain } from "./explain.js";
import { Layers } from "./layers.js";
import { Overview } from "./overview.js";
import { Samples } from "./samples.js";
import { Sources } from "./sources.js";
import { Step } from "./step.js";

export const VIEWS = {
  overview: { title: "Overview", draw: Overview },
  layers: { title: "Layers", draw: Layers },
  sources: { title: "Sources", draw: Sources, file: "groups.json" },
  samples: { title: "Samples", draw: Samples },
  step: { title: "Step", draw: Step },
  explain: { title: "Explain", draw: Explain, file: "explanations.json" },
};
