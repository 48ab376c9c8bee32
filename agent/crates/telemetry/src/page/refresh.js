// Keeps the page current by asking the agent for it again.

const PAUSE_MS = 1000;
const PATIENCE_MS = 4000;

/**
 * Replaces only what differs, so that selected text and focus survive.
 * @param {Node} shown
 * @param {Node} fresh
 */
function patch(shown, fresh) {
  const children = [...fresh.childNodes];
  if (shown.childNodes.length === children.length && shown.cloneNode().isEqualNode(fresh.cloneNode())) {
    for (const [index, child] of children.entries()) patch(shown.childNodes[index], child);
  } else {
    shown.parentNode?.replaceChild(fresh, shown);
  }
}

async function refresh() {
  const reply = await fetch(location.pathname, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const [shown, fresh] = [document.querySelector("main"), page.querySelector("main")];
  if (!reply.ok || !shown || !fresh) throw new Error("not the agent's page");
  patch(shown, fresh);
  document.title = page.title;
}

const silence = document.getElementById("silence");
let heard = new Date();
while (silence) {
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  try {
    await refresh();
    heard = new Date();
    silence.hidden = true;
  } catch {
    if (!silence.hidden) continue;
    silence.textContent = `The agent is not answering. This is how things stood at ${heard.toLocaleString()}.`;
    silence.hidden = false;
    document.title = "Not answering · npu-agent";
  }
}
