// Usage: node reader.mjs PACKAGE_DIRECTORY URL. Prints each entry, and leaves reconnecting to npm's
// `eventsource`.
import { createRequire } from "node:module";

const [directory, url] = process.argv.slice(2);
const { EventSource } = createRequire(`${directory}/`)("eventsource");
const alive = setTimeout(() => process.exit(1), 100_000); // its own timer does not keep Node up
const source = new EventSource(url);
source.onmessage = ({ data }) => {
  console.log(data);
  if (JSON.parse(data).event.kind === "turn_ended") {
    source.close();
    clearTimeout(alive);
  }
};
