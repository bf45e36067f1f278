LAB := -C internal/lab
LINT_VERSION := 2.12.2
LINT := $(CURDIR)/.bin/golangci-lint-$(LINT_VERSION)
APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5
APIDIFF := $(CURDIR)/.bin/apidiff-$(APIDIFF_VERSION)
RELEASED := ratelimit blacklist middleware cacheaside
PUBLIC := $(RELEASED) middleware/pagecache
# The last release, whose programs must compile against this one.
RELEASE := 399d22c
RELEASE_DIR := $(CURDIR)/.bin/release-$(RELEASE)
# The servers that the fault lab runs on besides the one on PATH. The first is the oldest that is supported.
OTHER_REDISES := redis-server-6.2 valkey-server-9.1
# The newer of the two supported Go releases.
NEWEST_GO := go1.27.5
# "make lint" runs go vet, so the tests need not. "make release-check" runs them at their full length.
TEST_FLAGS := -vet=off -short
# Puts a package from conda-forge in the target's directory.
install = micromamba create -qy -p $(CURDIR)/$@ -c conda-forge $(1) || { rm -rf $@; exit 1; }

.PHONY: run drill test lab release-check test-newest lab-redises mysql soak lint prebuilt-linter apidiff fuzz history bench bench-filter

run: # ARGS='-redis redis://127.0.0.1:6379'
	go run ./example $(ARGS)

drill:
	go run ./example/drill $(ARGS)

# Without GORACE, each package's tests would sleep for a second at their end.
test: # with the lowest versions of the dependencies that work
	GORACE=atexit_sleep_ms=0 go test -race $(TEST_FLAGS) -timeout 15m ./...

mysql: .bin/mysql # for the lab, from conda-forge, since Debian has none

.bin/mysql:
	$(call install,mysql-server=8.4)

# The tests of faults measure real time, so nothing else runs beside them.
FAULT_TESTS := ./faults ./soak
lab: # PostgreSQL, MariaDB, MySQL, an upgrade, the page in Chromium, and faults of Redis
	go test $(LAB) $(TEST_FLAGS) -parallel 4 -timeout 20m $$(go list $(LAB) ./... | grep -v $(FAULT_TESTS:.%=-e %))
	go test $(LAB) $(TEST_FLAGS) -p 1 -parallel 5 -timeout 20m $(FAULT_TESTS)

release-check: # the repeats that CI leaves out: the newest Go and dependencies, more seeds, and other Redis builds
	GOTOOLCHAIN=$(NEWEST_GO) $(MAKE) TEST_FLAGS= test-newest lab lab-redises
	go test $(LAB) ./databases -timeout 30m -run '/Queries/Differential' -query-seeds 6
	go test $(LAB) ./databases -timeout 30m -run '/Grammar' -grammar-statements 2000

test-newest: # the tests of "make test" at their full length, with the lab's versions of the dependencies
	go test $(LAB) -timeout 30m $$(go list ./...)

lab-redises: $(OTHER_REDISES:%=.bin/%)
	for server in $^; do echo $$server; \
		PATH="$(CURDIR)/$$server/bin:$$PATH" go test $(LAB) ./faults -count 1 -parallel 5 -timeout 30m || exit; done

$(OTHER_REDISES:%=.bin/%):
	$(call install,$(subst server-,server=,$(@F)))

SEED := 1
soak: # faults drawn at random, for 10,000,000 operations
	go test $(LAB) ./soak -v -count 1 -timeout 6h -soak-ops 10000000 -soak-seed $(SEED)

lint: $(LINT) apidiff
	@# The public packages must build without a C compiler.
	! go list -deps -f '{{if and .CgoFiles (not .Standard)}}{{.ImportPath}} needs cgo{{end}}' $(PUBLIC:%=./%) | grep .
	go build ./... && go vet ./... && $(LINT) run ./...
	cd internal/lab && go build ./... && go vet ./... && $(LINT) run ./...

$(LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)
	mv $(@D)/golangci-lint $@

prebuilt-linter: .bin/linter # from conda-forge, which spares "make lint" the minutes of building it
	ln -sf linter/bin/golangci-lint $(LINT)

.bin/linter:
	$(call install,golangci-lint=$(LINT_VERSION))

apidiff: $(APIDIFF) $(RELEASE_DIR) # fails on a change that could break a program written against the release
	for p in $(RELEASED); do \
		broken=$$($(APIDIFF) -incompatible $(RELEASE_DIR)/$$p.api ./$$p) || exit; \
		if [ -n "$$broken" ]; then echo "$$p: $$broken"; exit 1; fi; done

$(APIDIFF):
	GOBIN=$(@D) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
	mv $(@D)/apidiff $@

$(RELEASE_DIR): | $(APIDIFF)
	rm -rf $@.tmp && mkdir -p $@.tmp
	git archive -o $@.tmp/source.tar $(RELEASE)
	cd $@.tmp && tar -xf source.tar && for p in $(RELEASED); do $(APIDIFF) -w $$p.api ./$$p || exit; done
	mv $@.tmp $@

FUZZTIME := 20s
fuzz:
	for p in ratelimit middleware/internal/identity internal/blocklist internal/cache/entry internal/cache/depend internal/cache/codec internal/gormwatch/sqlscan; do \
		go test ./$$p -run '^$$' -fuzz . -fuzztime $(FUZZTIME) || exit; done

history: # 1,000,000 concurrent operations on each database, without and with another program writing
	go test $(LAB) ./databases -v -timeout 1h -run '/History' -history-ops 1000000
	go test ./internal/gormwatch/writepath/journal -v -timeout 1h -run 'Suite/History' -history-ops 1000000 -outside-lag 1s
	go test $(LAB) ./databases -v -timeout 1h -run '/Journal/History' -history-ops 1000000 -outside-lag 1s

BENCH := .
bench:
	go test $(LAB) ./bench -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 1h

bench-filter: # the filter at 100,000,000 keys
	go test $(LAB) ./bench -run '^$$' -bench Filter -benchtime 1x -timeout 30m -filter-keys 100000000
