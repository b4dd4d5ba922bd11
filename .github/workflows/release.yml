# For a tag such as v0.1.0, this builds the wheel, the archives and the images, and drafts a release.
# It is checked with actionlint, and has not been run.
name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  packages:
    runs-on: ubuntu-24.04
    # The programs need a glibc as new as this image's.
    container: rust:1-bookworm
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: apt-get update && apt-get install --yes --no-install-recommends python3-pip
      - run: make wheel dist CUDA=0
      - run: make dist CUDA=1
      # GitHub takes no asset of 2 GiB or more, and the CUDA archive may be that large.
      - name: Split what is too large for a release
        run: |
          find target/dist -type f -size +2000M \
            -exec split --bytes=2000M --numeric-suffixes {} {}. \; -delete
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist/*
          compression-level: 0
          if-no-files-found: error

  images:
    needs: packages
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      # The repository's variable IMAGE_REGISTRY is a host and a path, as `images.registry` in the chart.
      REGISTRY: ${{ vars.IMAGE_REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the images
        run: |
          for target in scheduler worker-cpu worker-cuda; do
            docker build --file deploy/Dockerfile --target "$target" \
              --tag "${REGISTRY:+$REGISTRY/}plimsoll-$target:${GITHUB_REF_NAME#v}" .
          done
      - name: Push them, if there is a registry
        if: vars.IMAGE_REGISTRY != ''
        env:
          REGISTRY_USER: ${{ vars.IMAGE_REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.IMAGE_REGISTRY_TOKEN || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          for target in scheduler worker-cpu worker-cuda; do
            docker push "$REGISTRY/plimsoll-$target:${GITHUB_REF_NAME#v}"
          done

  release:
    needs: [packages, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum plimsoll-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes plimsoll-* SHA256SUMS
