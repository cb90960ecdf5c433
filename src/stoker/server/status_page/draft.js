// The message that is being written: its text, and images that are chosen, pasted or dropped.

// The server's limits. They are checked here too, so that one bad file does not cost the message.
const MAX_IMAGE_BYTES = 12 * 2 ** 20;
const MAX_IMAGE_PIXELS = 2 ** 26;
const IMAGE_SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/gif": /^GIF8/,
  "image/webp": /^RIFF.{4}WEBP/s,
};

const loaded = (target, start) =>
  new Promise((resolve, reject) => {
    Object.assign(target, { onload: () => resolve(target), onerror: reject });
    start(target);
  });

// `room` is in bytes. The type comes from the content, since a file's name may say another.
async function readImage(file, room) {
  const { name, size } = file;
  const refuse = (why) => {
    throw new Error(`${name} ${why}.`);
  };
  const head = await file.slice(0, 12).arrayBuffer().catch(() => refuse("cannot be read"));
  const start = String.fromCharCode(...new Uint8Array(head));
  const type = Object.keys(IMAGE_SIGNATURES).find((each) => IMAGE_SIGNATURES[each].test(start));
  if (!type) refuse("is not a PNG, JPEG, WebP or GIF image");
  if (size > MAX_IMAGE_BYTES) refuse("is larger than 12 MiB");
  if (size > room) refuse("does not fit: a message's images may have 12 MiB together");
  const read = (reader) => reader.readAsDataURL(file.slice(0, size, type));
  const { result: url } = await loaded(new FileReader(), read).catch(() => refuse("cannot be read"));
  const picture = await loaded(new Image(), (image) => (image.src = url)).catch(() => refuse("is broken"));
  if (picture.naturalWidth * picture.naturalHeight > MAX_IMAGE_PIXELS) {
    refuse(`has more than ${MAX_IMAGE_PIXELS.toLocaleString("en")} pixels`);
  }
  return { name, size, url };
}

class Draft {
  box = byId("message");
  images = [];
  reading = Promise.resolve(true); // of the files that were added: whether the last were all taken
  numReading = 0;

  // `report` shows a problem, or with an empty text takes it away.
  constructor(report) {
    this.report = report;
    this.box.addEventListener("input", () => this.fit());
    for (const type of ["resize", "hashchange"]) addEventListener(type, () => this.fit());
    byId("attach").addEventListener("click", () => byId("files").click());
    byId("files").addEventListener("change", ({ target }) => {
      this.attach([...target.files]);
      target.value = ""; // so that the same file can be chosen again
    });
    document.addEventListener("paste", (event) => this.paste(event));
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => this.drag(event));
    }
  }

  get isEmpty() {
    return !this.box.value.trim() && !this.images.length;
  }

  paste(event) {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    this.attach([...files]);
  }

  // Anywhere on the page, where the browser would open the file in place of the conversation.
  drag(event) {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    byId("compose").classList.toggle("target", event.type === "dragover");
    if (event.type === "drop") this.attach([...event.dataTransfer.files]);
  }

  attach(files) {
    if (byId("chat").hidden) return;
    this.numReading++;
    this.reading = this.reading.then(async () => {
      const problems = [];
      for (const file of files) {
        const room = this.images.reduce((left, { size }) => left - size, MAX_IMAGE_BYTES);
        await readImage(file, room).then(
          (image) => this.addImage(image),
          (error) => problems.push(error.message),
        );
      }
      const more = problems.length > 3 ? [`${problems.length - 3} more files were left out.`] : [];
      this.report([...problems.slice(0, 3), ...more].join(" "));
      this.numReading--;
      return !problems.length;
    });
  }

  addImage(image) {
    this.images.push(image);
    const item = add(byId("attached"), "div");
    addImage(item, image);
    const button = addButton(item, "", "×");
    button.setAttribute("aria-label", `Remove ${image.name}`);
    button.addEventListener("click", () => {
      this.images = this.images.filter((each) => each !== image);
      item.remove();
      this.box.focus();
    });
  }

  // Empties the draft, and returns what it held.
  take() {
    const message = { text: this.box.value, images: this.images };
    [this.box.value, this.images] = ["", []];
    byId("attached").replaceChildren();
    this.fit();
    return message;
  }

  // Before whatever has been typed since.
  restore({ text, images }) {
    this.box.value = [text, this.box.value].filter((each) => each.trim()).join("\n\n");
    for (const image of images) this.addImage(image);
    this.fit();
  }

  // The style sheet sets the greatest height. The frame is held meanwhile, or the conversation
  // above would be scrolled by the measuring.
  fit() {
    const { box } = this;
    const frame = byId("compose");
    frame.style.minHeight = `${frame.offsetHeight}px`;
    box.style.height = "";
    if (box.value) box.style.height = `${box.scrollHeight}px`;
    frame.style.minHeight = "";
  }
}
