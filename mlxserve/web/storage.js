// What the tab keeps through a reload. The browser gives it about 5 MB.

export const kept = (name, otherwise) => JSON.parse(sessionStorage[`mlxserve.${name}`] ?? "null") ?? otherwise;

export const isKept = (name) => `mlxserve.${name}` in sessionStorage;

export const forget = (name) => sessionStorage.removeItem(`mlxserve.${name}`);

// Returns false if there is no room. The previous chat gets only the room that the rest leaves.
export function keep(name, value) {
  try {
    sessionStorage[`mlxserve.${name}`] = JSON.stringify(value);
    return true;
  } catch {
    if (!isKept("previousChat")) return false;
    forget("previousChat");
    return keep(name, value);
  }
}
