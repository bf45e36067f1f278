version: "2"
linters:
  default: standard
  enable: [bodyclose, errorlint, gocritic, gocyclo, misspell, nolintlint, revive, rowserrcheck, unconvert, unparam]
  settings:
    gocyclo:
      min-complexity: 20
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/ginshield/ginshield]
