// What the browser keeps. A run's summary is stored apart from its tokens, which take about 3 kB each and are read
// only when the run is opened. Later releases must read these stores: see docs/compatibility.md.

const VERSION = 1;
const STORES = ["summaries", "choices"];
const tabs = new BroadcastChannel("logitsmith");
let opened;

/** A small text from an earlier visit. A browser that blocks storage has none. */
export function recall(name, storage = "localStorage") {
  try {
    return window[storage].getItem(`logitsmith.${name}`);
  } catch {
    return null;
  }
}

export function remember(name, text, storage = "localStorage") {
  try {
    window[storage].setItem(`logitsmith.${name}`, text);
  } catch {
    // The address holds the same text, so a reload still finds it.
  }
}

export const oldestFirst = (one, other) => one.started - other.started;

export async function loadSummaries() {
  const summaries = await transact("readonly", (stores) => stores.summaries.getAll());
  return summaries.sort(oldestFirst);
}

export const loadChoices = (id) => transact("readonly", (stores) => stores.choices.get(id));

export async function saveRun({ choices, ...summary }) {
  await transact("readwrite", (stores) => {
    stores.choices.put(choices, summary.id);
    stores.summaries.put(summary, summary.id);
  });
  tabs.postMessage({ summary });
}

export async function deleteRuns(ids) {
  await transact("readwrite", (stores) => {
    for (const store of Object.values(stores)) for (const id of ids) store.delete(id);
  });
  tabs.postMessage({ ids });
}

/** `onSave` is given the summary of a run that another tab has saved, and `onDelete` the ids that it has deleted. */
export function watchOtherTabs(onSave, onDelete) {
  tabs.addEventListener("message", ({ data }) => (data.summary ? onSave(data.summary) : onDelete(data.ids)));
}

/** Gives the result of the request that `work` returns, once the whole transaction is stored. */
async function transact(mode, work) {
  const transaction = (await (opened ??= open())).transaction(STORES, mode);
  const request = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
  transaction.commit(); // left to commit itself, it would be dropped if the page were left first
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("logitsmith", VERSION);
    request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
