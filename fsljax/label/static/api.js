// Calls the server. All addresses are relative, so each carries the token with which the page's own begins.

/** Runs one of the actions in actions.py, and returns its result. A refusal is thrown as an Error. */
export async function call(action, parameters = {}) {
  let response;
  try {
    response = await fetch(`api/${action}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(parameters),
    });
  } catch {
    throw new Error("fsljax label has stopped, so that was not done. Start it again: earlier labels are saved.");
  }
  if (!response.headers.get("Content-Type")?.includes("json")) throw new Error(await response.text());
  const { result, error } = await response.json();
  if (error) throw new Error(error);
  return result;
}

export const about = await call("about");

/** Returns a class's name as the page shows it. */
export function shownName(name) {
  return name === about.no_class ? "None of these" : name;
}

/** Returns the class that a typed name means, so that "None of these" never becomes a class of its own. */
export function typedClass(name) {
  return name.trim().toLowerCase() === shownName(about.no_class).toLowerCase() ? about.no_class : name;
}
