/**
 * Builds Paseo's daemon and command line from a checkout, into the current directory. The checkout is only read.
 *
 *     node build.mjs CHECKOUT
 */

import { execFileSync } from "node:child_process";
import { cpSync, globSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join, resolve } from "node:path";

const checkout = process.argv[2];
const read = (path) => JSON.parse(readFileSync(join(checkout, path), "utf8"));
const outputs = { server: "dist/server", cli: "dist", relay: "dist", highlight: "dist" };
const locked = read("package-lock.json").packages;
const npm = (cwd, ...args) =>
  execFileSync("npm", [...args, "--ignore-scripts", "--no-audit", "--no-fund"], { cwd, stdio: "inherit" });

writeFileSync("package.json", "{}");
npm(".", "install", "esbuild@0.25.12");
const { buildSync } = createRequire(resolve("package.json"))("esbuild");
mkdirSync("node_modules/@getpaseo");

for (const [name, output] of Object.entries(outputs)) {
  const [dir, manifest] = [`packages/${name}`, read(`packages/${name}/package.json`)];
  // The speech engine is large, and is only loaded for dictation.
  const wanted = Object.keys(manifest.dependencies).filter((name) => !/^@getpaseo\/|^onnxruntime/.test(name));
  const version = (name) => (locked[`${dir}/node_modules/${name}`] ?? locked[`node_modules/${name}`]).version;
  const dependencies = Object.fromEntries(wanted.map((name) => [name, version(name)]));
  cpSync(join(checkout, dir, "src"), join(dir, output), { recursive: true });
  writeFileSync(join(dir, "package.json"), JSON.stringify({ ...manifest, dependencies, devDependencies: {} }));
  npm(dir, "install", "--legacy-peer-deps");
  const outdir = join(dir, output);
  const entryPoints = globSync(`${outdir}/**/*.ts`).filter((file) => !/\.(test|d)\.ts$/.test(file));
  buildSync({ entryPoints, outdir, outbase: outdir, format: "esm", target: "node22", logLevel: "error" });
  symlinkSync(resolve(dir), `node_modules/@getpaseo/${name}`);
}
