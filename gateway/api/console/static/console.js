// The console's page: asks the gateway for its state every two seconds, and draws it.

import { getJson, watchKeys } from "./api.js";
import { drawCharts } from "./charts.js";
import { find, setText } from "./dom.js";
import { count } from "./format.js";
import { listModels, startPlayground } from "./playground.js";
import { drawWorkers } from "./workers.js";

const POLL_MS = 2000;

let previous = null;
let isRefused = false;

async function refresh() {
  try {
    const [info, history] = await Promise.all([
      getJson("server_info", "admin"),
      getJson("server_history", "admin"),
    ]);
    setText(find("#model"), `${info.model}, ${count(info.requests_in_flight)} in flight`);
    setText(find("#advice"), info.advice);
    find("#charts").replaceChildren(...drawCharts([...history.points, info.recent]));
    find("#workers").replaceChildren(...drawWorkers(previous ?? info, info));
    find("#fleet").hidden = false;
    previous = info;
  } catch (error) {
    showFailure(error);
  }
}

function showFailure(error) {
  isRefused = error.status === 401;
  find("#fleet").hidden = true;
  if (isRefused) {
    find("#keys").open = true;
    setText(find("#advice"), "Give the admin key to see the fleet, or the API key if there is only one.");
  } else {
    setText(find("#advice"), `The gateway does not answer: ${error.message}`);
  }
}

async function refreshForever() {
  // A wrong key is not tried again, because each refusal is logged.
  if (!document.hidden && !isRefused) {
    await refresh();
  }
  setTimeout(refreshForever, POLL_MS);
}

watchKeys(() => {
  isRefused = false;
  refresh();
  listModels();
});
startPlayground();
refreshForever();
