# A tag such as v0.1.0 publishes an image for amd64 and arm64, the binaries for Linux and macOS, the chart and the
# manifests.
# It needs the variables REGISTRY (a host) and IMAGE_NAME (a path on it), and the secrets REGISTRY_USER and
# REGISTRY_PASSWORD.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    container: rust:1.95-bookworm
    timeout-minutes: 45
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: cargo xtask dist
      - name: Check that the tag is the version
        run: test "$(target/dist/berth --version)" = "berth ${GITHUB_REF_NAME#v}"
      - name: Pack
        run: |
          mkdir out
          mv target/dist/berth-image.tar "out/berth-image-$ARCH.tar"
          tar -czf "out/berth-linux-$ARCH.tar.gz" -C target/dist berth berth-cni kubectl-berth
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: out

  # Only the commands for a workstation. Apple's tools build for both architectures on either.
  macos:
    runs-on: macos-15
    timeout-minutes: 45
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal --target aarch64-apple-darwin,x86_64-apple-darwin
      - run: cargo build --release --locked --bin berth --target aarch64-apple-darwin --target x86_64-apple-darwin
      - name: Pack
        run: |
          mkdir out
          for pair in arm64:aarch64 amd64:x86_64; do
            folder="target/${pair#*:}-apple-darwin/release"
            ln -s berth "$folder/kubectl-berth"
            COPYFILE_DISABLE=1 tar -czf "out/berth-darwin-${pair%:*}.tar.gz" -C "$folder" berth kubectl-berth
          done
      - name: Try the build for this machine
        run: |
          cd target/aarch64-apple-darwin/release
          test "$(./berth --version)" = "berth ${GITHUB_REF_NAME#v}"
          ./kubectl-berth plan --nodes 64
          ./berth crds | cmp - "$GITHUB_WORKSPACE/deploy/chart/files/crds.yaml"
          ./berth agent --node-name node1 2>&1 | grep "only on a Linux node"
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: out

  publish:
    needs: [test, build, macos]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      IMAGE_NAME: ${{ vars.IMAGE_NAME }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: out
          merge-multiple: true
      - name: Push the image
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image="${REGISTRY:?set the variable REGISTRY}/${IMAGE_NAME:?set the variable IMAGE_NAME}:${GITHUB_REF_NAME#v}"
          printenv REGISTRY_PASSWORD | docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin
          for arch in amd64 arm64; do
            skopeo copy "oci-archive:out/berth-image-$arch.tar" "docker://$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Name that image in the chart and the manifests
        run: |
          sed -i "s|berth\.dev/berth\b|$REGISTRY/$IMAGE_NAME|" deploy/*.yaml deploy/chart/values.yaml
          helm package deploy/chart --destination out
          cp deploy/*.yaml out
          cd out && sha256sum -- * > ../SHA256SUMS
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes out/* SHA256SUMS
