// Nodes from the server's trees. A tree is a string, or a list of a tag, its attributes and its children.

const MATHML = "http://www.w3.org/1998/Math/MathML";

function build(tree, namespace) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const [tag, attributes, ...children] = tree;
  const node = document.createElementNS(tag === "math" ? MATHML : namespace, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(build(child, node.namespaceURI));
  return node;
}

const isSameElement = (old, tree) =>
  Array.isArray(old) && Array.isArray(tree) && JSON.stringify(old.slice(0, 2)) === JSON.stringify(tree.slice(0, 2));

// Nodes are changed in place, so that a growing block keeps its selection, scrolling and buttons.
export function updateChildren(parent, oldTrees, trees) {
  const nodes = [...parent.childNodes];
  trees.forEach((tree, index) => {
    const [old, node] = [oldTrees[index], nodes[index]];
    if (old === tree) return;
    if (!node) parent.append(build(tree, parent.namespaceURI));
    else if (isSameElement(old, tree)) updateChildren(node, old.slice(2), tree.slice(2));
    else if (typeof old === "string" && tree.startsWith?.(old)) node.appendData(tree.slice(old.length));
    else node.replaceWith(build(tree, parent.namespaceURI));
  });
  for (const node of nodes.slice(trees.length)) node.remove();
}
