package admin

import (
	"embed"
	"net/http"
)

//go:embed ui openapi.yaml
var files embed.FS

// contentPolicy lets the page load and call nothing but the relay, and makes the
// browser refuse any string that a script would have parsed as markup.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// mountDashboard serves files that hold nothing of the pool, so they need no token.
func mountDashboard(mux *http.ServeMux) {
	serve := func(w http.ResponseWriter, r *http.Request) {
		name := r.PathValue("file")
		if name == "" {
			name = "index.html"
		}
		w.Header().Set("Content-Security-Policy", contentPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "same-origin")
		w.Header().Set("Cache-Control", "no-cache")
		http.ServeFileFS(w, r, files, "ui/"+name)
	}
	mux.HandleFunc("GET /{$}", serve)
	mux.HandleFunc("GET /ui/{file}", serve)
}

func serveDescription(c *call) error {
	c.w.Header().Set("Content-Type", "application/yaml")
	http.ServeFileFS(c.w, c.r, files, "openapi.yaml")
	return nil
}
