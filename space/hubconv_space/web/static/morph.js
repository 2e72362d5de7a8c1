// Makes an element equal to a newer version of itself. Whatever stays keeps its focus, caret and open folds.

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (fresh.hasAttribute("data-pending") && old.dataset.of === fresh.dataset.of) return;
  // Moving a menu's options out of the newer version would change its value.
  const { value, checked } = fresh;
  copyAttributes(old, fresh);
  morphChildren(old, fresh);
  if (old.matches("[type=checkbox], [type=radio]")) {
    old.checked = checked;
  } else if (old.matches("select, [type=text]:not(:focus), textarea:not(:focus)")) {
    old.value = value;
  }
}

function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    // Only the visitor closes a fold.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

function morphChildren(old, fresh) {
  const unused = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const index = unused.findIndex((each) => each.nodeName === child.nodeName && each.id === child.id);
    if (index < 0) return child;
    const [twin] = unused.splice(index, 1);
    morph(twin, child);
    return twin;
  });
  for (const child of unused) {
    if (child.hasAttribute?.("data-until-input")) children.push(child);
    else child.remove();
  }
  // A node that is moved loses the focus, so the others make way for the one that has it.
  let place = old.firstChild;
  for (const child of children) {
    if (child === place || child.contains(document.activeElement)) place = child.nextSibling;
    else old.insertBefore(child, place);
  }
}
